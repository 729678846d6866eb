"""All that decides a cube's pixels, as one value that is sent to each worker."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from raycd.core.box import Box
from raycd.cube.schema import SHIFT_SQUARE
from raycd.detectors.protocol import Recipe
from raycd.inference.windows import WindowGrid
from raycd.pipeline.alignment.methods import MatcherSpec
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.alignment.tiles import Tile, TileGrid
from raycd.pipeline.calibration_field import Cell, CellGrid
from raycd.pipeline.pairing import Pairing
from raycd.pipeline.scene_index import SceneIndex
from raycd.sources import Stack
from raycd.sources.crop import Crop

MAX_AREA_WITHOUT_SITES = 4096**2  # px: one task holds such a grid, with all its tiles
MAX_SITE_SHIFT = 64  # px


@dataclass(frozen=True)
class Pipeline:
    stack: Stack  # as it lies once it is aligned, on the working grid
    recipe: Recipe
    pairing: Pairing
    alignment: Alignment | None
    crop: Crop

    @property
    def shape(self) -> tuple[int, int]:
        height, width = self.stack.grid.shape
        return height, width

    @property
    def matchers(self) -> MatcherSpec | None:
        return self.alignment.matchers if self.alignment else None

    @property
    def step_count(self) -> int:
        """Step `n` of the cube is date `n + 1` of the stack."""
        return len(self.stack.dates) - 1

    @property
    def history_depth(self) -> int:
        """How many clear observations of each pixel a task keeps."""
        return min(self.recipe.memory, self.step_count) if self.pairing.baseline is None else 1

    @property
    def windows(self) -> WindowGrid:
        return WindowGrid(self.shape, self.recipe.window, self.recipe.overlap)

    @property
    def cells(self) -> CellGrid:
        return CellGrid(self.shape)

    @cached_property
    def scenes(self) -> SceneIndex:
        return SceneIndex(self.stack)

    @property
    def uses_sites(self) -> bool:
        """Whether calibration aligns small sites of its own, so that it needs no tile's field."""
        alignment = self.alignment
        if not alignment or alignment.always_searches or alignment.matchers:
            return False
        return (
            math.prod(self.shape) > MAX_AREA_WITHOUT_SITES and alignment.max_shift <= MAX_SITE_SHIFT
        )

    @property
    def dependency_radius(self) -> int:
        """How far from a pixel a scene can lie and still affect its answer, in pixels."""
        calibration_radius = self.cells.dependency_radius * bool(self.recipe.calibration)
        return self.recipe.window + self.alignment_radius + calibration_radius

    @property
    def alignment_radius(self) -> int:
        """How far from a box a scene can lie and still affect its aligned pixels."""
        return TileGrid.max_side + self.alignment.dependency_radius if self.alignment else 0

    def find_shift_squares(self, block: Box) -> Box:
        """Return the pixels of the cube's chunks of `shift` that a block touches."""
        squares = self.crop.to_cube(block).cells(SHIFT_SQUARE).scaled(SHIFT_SQUARE)
        return self.crop.to_grid(squares) & self.crop.box

    def find_tiles(self, block: Box) -> list[Tile]:
        """Return the tiles whose fields it takes to compute a block, and to store its shifts."""
        if not self.alignment:
            return []
        boxes = self.find_shift_squares(block), self.windows.add_halo(block)
        return sorted({tile for box in boxes for tile in self.alignment.tiles.find_tiles(box)})

    def find_cells(self, block: Box) -> list[Cell]:
        """Return the cells whose calibration a block needs."""
        return (
            self.cells.find_cells(self.windows.add_halo(block)) if self.recipe.calibration else []
        )

    def find_cell_tiles(self, cell: Cell) -> list[Tile]:
        """Return the tiles whose fields it takes to calibrate a cell."""
        if not self.alignment or self.uses_sites:
            return []
        return self.alignment.tiles.find_tiles(self.cells.get_box(cell))

    def find_dependencies(self, blocks: Iterable[Box]) -> tuple[list[Cell], list[Tile]]:
        """Return the cells and the tiles that these blocks of the cube need, each in order."""
        cells, tiles = set[Cell](), set[Tile]()
        for block in map(self.crop.to_grid, blocks):
            cells.update(self.find_cells(block))
            tiles.update(self.find_tiles(block))
        tiles.update(tile for cell in cells for tile in self.find_cell_tiles(cell))
        return sorted(cells), sorted(tiles)
