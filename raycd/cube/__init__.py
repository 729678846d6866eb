"""The cube: its schema, its storage and its record of finished work."""
