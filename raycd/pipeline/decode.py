"""Decodes and uploads dates, and lets every stage of a task share the resident pixels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from raycd.core.box import Box, get_bounding_box
from raycd.core.cancellation import CancellationToken
from raycd.core.device import Device
from raycd.core.errors import ReadError
from raycd.core.image import CLEAR, NO_DATA, Image
from raycd.core.stopwatch import Stopwatch
from raycd.core.tensors import DeviceImage
from raycd.core.threads import MapFunction
from raycd.core.transfer import StagingBuffer, Transfer, upload_arrays
from raycd.pipeline.damaged import decode_readable
from raycd.pipeline.resample import ResamplingPlan, Windows, plan_resampling, resample_windows
from raycd.pipeline.scene_index import REFERENCE
from raycd.sources import Reader, Stack
from raycd.sources.assembly import assemble_date
from raycd.sources.decoded import DecodedDate

_ATLAS_PADDING = 3  # px: the reach of the bicubic kernel


@dataclass(frozen=True)
class Atlas:
    """An image that holds one or more boxes of the grid."""

    image: DeviceImage
    boxes: np.ndarray  # (box, 4)
    offsets: np.ndarray  # (box, 2): add them to a grid position to get that in `image`

    @classmethod
    def from_image(cls, image: DeviceImage) -> Atlas:
        return cls(image, np.array([image.box]), -np.array([image.box[:2]]))

    def find_offsets(self, boxes: np.ndarray) -> np.ndarray | None:
        """Return the offset of each of (box, 4), or None if any of them is not held."""
        starts_inside = (boxes[:, None, :2] >= self.boxes[:, :2]).all(2)
        is_held = starts_inside & (boxes[:, None, 2:] <= self.boxes[:, 2:]).all(2)
        return self.offsets[is_held.argmax(1)] if is_held.any(1).all() else None


class ImageLoader:
    """Brings pixels from storage to the device. Threads may share it. It ignores the aoi."""

    def __init__(
        self,
        stack: Stack,
        device: Device,
        reference: Stack | None = None,
        map_strips: MapFunction = map,
        stopwatch: Stopwatch | None = None,
        cancellation: CancellationToken | None = None,
    ) -> None:
        self.device, self.grid_shape = device.kind, stack.grid.shape.yx
        self._record_progress = record_progress = (
            cancellation or CancellationToken()
        ).record_progress
        self._reader = replace(stack, aoi=None).reader(device.threads, record_progress)
        self._reference_reader = reference and reference.reader(device.threads, record_progress)
        self._band_counts = len(stack.bands), len((reference or stack).bands)
        self._map_strips, self._stopwatch = map_strips, stopwatch or Stopwatch()

    def start_loading(self, date: int, box: Box) -> Transfer[DecodedDate]:
        """Decode into pinned memory, and start the upload."""
        (reader, index), staging = self._locate(date), StagingBuffer(self.device)
        with self._stopwatch("read"):
            return staging.start_upload(reader.decode(index, box, staging.allocate))

    def finish_loading(self, upload: Transfer[DecodedDate]) -> DeviceImage:
        with self._stopwatch("read"):
            return assemble_date(upload.wait_on_device(), self.device, self._map_strips)

    def load_readable(self, date: int, box: Box) -> DeviceImage:
        """Load a box, with NO_DATA in place of corrupt source tiles."""
        try:
            return self.finish_loading(self.start_loading(date, box))
        except ReadError as error:
            (image,) = self._decode_readable(date, [box], error)
        pixels, quality = upload_arrays([image.pixels, image.quality], self.device)
        return DeviceImage(box, pixels, quality, None)

    def load_atlas(self, date: int, boxes: np.ndarray) -> Atlas:
        """Load small, scattered (box, 4) as one image in physical units, one below the other.

        Corrupt source tiles are NO_DATA.
        """
        self._record_progress()
        (reader, index), parts = self._locate(date), [Box(*box) for box in boxes.tolist()]
        try:
            with self._stopwatch("read"):
                images = [part.to_image().physical() for part in reader.decode_many(index, parts)]
        except ReadError as error:
            images = self._decode_readable(date, parts, error)
        # Repeated edges stand for what lies beyond the grid, as they do in `gather_windows`.
        shapes = boxes[:, 2:] - boxes[:, :2]
        cell_shape = shapes.max(0) + 2 * _ATLAS_PADDING
        after = (cell_shape - shapes - _ATLAS_PADDING).tolist()
        pixels, quality = [], []
        for image, (below, right) in zip(images, after, strict=True):
            padding = (_ATLAS_PADDING, below), (_ATLAS_PADDING, right)
            pixels.append(np.pad(image.pixels, ((0, 0), *padding), "edge"))
            quality.append(np.pad(image.quality, padding, "edge"))
        arrays = [np.concatenate(pixels, 1), np.concatenate(quality)]
        tensors = upload_arrays(arrays, self.device)
        corners = np.outer(np.arange(len(boxes)), (cell_shape[0], 0)) + _ATLAS_PADDING
        atlas = DeviceImage(Box.of(arrays[1].shape), tensors[0], tensors[1], None)
        return Atlas(atlas, boxes, corners - boxes[:, :2])

    def read_unmasked(self, date: int, box: Box) -> np.ndarray:
        """Return bool (y, x) that includes all CLEAR pixels, without decoding the imagery."""
        reader, index = self._locate(date)
        return reader.unmasked(index, box)

    def load_mask(self, date: int, box: Box) -> DeviceImage:
        """Return `read_unmasked` as an image without bands."""
        flags = np.where(self.read_unmasked(date, box), np.uint8(CLEAR), np.uint8(NO_DATA))
        (quality,) = upload_arrays([flags], self.device)
        return DeviceImage(box, quality.new_empty(0, *box.shape), quality, None)

    def close(self) -> None:
        self._reader.close()
        if self._reference_reader:
            self._reference_reader.close()

    def _decode_readable(self, date: int, boxes: list[Box], error: ReadError) -> list[Image]:
        band_count = self._band_counts[date == REFERENCE]
        with self._stopwatch("read"):
            return decode_readable(*self._locate(date), boxes, band_count, error)

    def _locate(self, date: int) -> tuple[Reader, int]:
        if date == REFERENCE and self._reference_reader:
            return self._reference_reader, 0
        return self._reader, date


@dataclass(frozen=True)
class ImageSource:
    """Serves pixels from the resident atlases, and loads those that they lack."""

    loader: ImageLoader
    resident: dict[int, Atlas] = field(default_factory=dict)  # by date

    def with_resident(self, date: int, atlas: Atlas) -> ImageSource:
        return ImageSource(self.loader, self.resident | {date: atlas})

    def find_windows(
        self, date: int, boxes: np.ndarray, is_scattered: bool = False
    ) -> tuple[DeviceImage, np.ndarray]:
        """Return an image that holds (box, 4) of the grid, and the offset of each there.

        Scattered boxes are loaded one by one, and others as their bounding box. In what is loaded,
        corrupt source tiles are NO_DATA, so results must come from `find_image`.
        """
        atlas = self.resident.get(date)
        if atlas is None or (offsets := atlas.find_offsets(boxes)) is None:
            if is_scattered:
                atlas = self.loader.load_atlas(date, boxes)
                return atlas.image, atlas.offsets
            atlas = Atlas.from_image(self.loader.load_readable(date, get_bounding_box(boxes)))
            offsets = atlas.offsets.repeat(len(boxes), 0)
        return atlas.image, offsets

    def find_image(self, date: int, box: Box) -> DeviceImage:
        """Return an image that holds `box`. Raise ReadError if any of it cannot be decoded."""
        atlas = self.resident.get(date)
        if atlas is not None and atlas.find_offsets(np.array([box])) is not None:
            return atlas.image
        return self.loader.finish_loading(self.loader.start_loading(date, box))

    def resample(
        self,
        date: int,
        plan: ResamplingPlan,
        is_scattered: bool = False,
        keeps_masked: bool = False,
    ) -> Windows:
        image, offsets = self.find_windows(date, plan.source_boxes, is_scattered)
        uploaded = upload_arrays(plan.locate(offsets), self.loader.device)
        return resample_windows(image, uploaded, keeps_masked)

    def read_box(self, date: int, box: Box, shift: np.ndarray | None = None) -> Windows:
        """Return one window, moved by the (2, row, column) `shift` of the nodes around it."""
        nodes = None if shift is None else shift[None]
        return self.resample(
            date, plan_resampling([box], nodes, self.loader.grid_shape), False, True
        )

    def read_image(self, date: int, box: Box, shift: np.ndarray | None = None) -> Image:
        """Return `read_box` on the host. Raise ReadError if any of it cannot be decoded."""
        nodes = None if shift is None else shift[None]
        plan = plan_resampling([box], nodes, self.loader.grid_shape)
        atlas = Atlas.from_image(self.find_image(date, get_bounding_box(plan.source_boxes)))
        windows = self.with_resident(date, atlas).resample(date, plan, keeps_masked=True)
        quality = None if windows.quality is None else windows.quality[0, 0]
        return DeviceImage(box, windows.pixels[0], quality, None).to_host()
