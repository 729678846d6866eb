"""Writes settings.md from the job model: python -m docs.make_settings"""

from pathlib import Path

from raycd.job import Job

PAGE = Path(__file__).with_name("settings.md")
HEAD = """\
# Settings

A setting has one name as a key in a job file (`model_output`), a keyword in Python and an option
(`--model-output`). On the command line, write a list with commas and a mapping in YAML:
`--bands red,nir --mask '{band: 5, values: [3, 4]}'`. Where no default is shown, raycd takes it from
the source or the detector, or chooses it; `raycd plan` shows the result.

| Setting | Default | Meaning |
|---|---|---|
"""


def page() -> str:
    rows = []
    for name, setting in Job.model_fields.items():
        plain = isinstance(setting.default, str | int | float)
        default = f"`{str(setting.default).lower()}`" if plain else ""
        rows.append(f"| `{name}` | {default} | {setting.description} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
