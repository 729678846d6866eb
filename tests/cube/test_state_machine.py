"""Random histories of a cube: no step is lost, and a reader never sees a mixture of versions."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import xarray as xr
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import raycd
from raycd.cube.snapshot import CubeChangedError
from tests.cube.lifecycle import WIDTH, Archive, kill_after, read_change

widths = st.sampled_from([WIDTH, WIDTH // 2])
kill_indexes = st.none() | st.integers(0, 70)  # of the write; a run that has fewer finishes


class CubeMachine(RuleBasedStateMachine):
    """Each rule alters the archive or the settings, and then runs the job."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.archive = Archive(Path(self.directory.name, "in"), days=(0, 16, 32))
        self.output = Path(self.directory.name, "out")
        self.cut, self.needs_overwrite = 0.5, False
        self.expired_days = []
        self.archive.run_job(self.output)
        self.published = self.archive.get_expected_change()
        self.readers = [(raycd.open_cube(self.output), self.published)]

    def teardown(self):
        self.directory.cleanup()

    @rule(width=widths, kill_index=kill_indexes)
    def append_scene(self, width, kill_index):
        self.archive.write_scene(max(self.archive.pixels) + 16, width)
        self.run_job(kill_index)

    @rule(data=st.data(), width=widths, kill_index=kill_indexes)
    def insert_scene(self, data, width, kill_index):
        days = set(range(self.get_live_days()[0], max(self.archive.pixels))) - set(
            self.archive.pixels
        )
        self.archive.write_scene(data.draw(st.sampled_from(sorted(days))), width)
        self.run_job(kill_index)

    @rule(data=st.data(), width=widths, kill_index=kill_indexes)
    def replace_scene(self, data, width, kill_index):
        first_day, *days = self.get_live_days()  # the first fixes the grid, or needs an expired one
        day = data.draw(st.sampled_from(days if self.expired_days else [first_day, *days]))
        self.archive.write_scene(day, WIDTH if day == first_day else width)
        self.run_job(kill_index)

    def get_live_days(self):
        return sorted(set(self.archive.pixels) - set(self.expired_days))

    def can_expire(self):
        """The next scene must be whole, so that the expected change needs no expired pixel."""
        days, archive = self.get_live_days(), self.archive
        is_published = not self.needs_overwrite and self.published == archive.get_expected_change(
            self.cut
        )
        return is_published and len(days) > 2 and np.isfinite(archive.pixels[days[1]]).all()

    @precondition(can_expire)
    @rule(kill_index=kill_indexes)
    def expire_scene(self, kill_index):
        self.expired_days.append(self.get_live_days()[0])
        self.archive.get_path(self.expired_days[-1]).unlink()
        self.run_job(kill_index)

    @rule(kill_index=kill_indexes)
    def overwrite_cube(self, kill_index):
        while self.expired_days:
            del self.archive.pixels[self.expired_days.pop()]
        self.cut, self.needs_overwrite = 2 - self.cut, True
        self.run_job(kill_index)

    @precondition(lambda self: self.published != self.archive.get_expected_change(self.cut))
    @rule(kill_index=kill_indexes)
    def run_job(self, kill_index):
        expected = self.archive.get_expected_change(self.cut)
        with kill_after(float("inf") if kill_index is None else kill_index) as kills:
            summary = self.archive.run_job(self.output, self.cut, overwrite=self.needs_overwrite)
        cube = raycd.open_cube(self.output)
        change = read_change(cube)
        if kills:
            assert change in (self.published, expected)
        else:
            assert summary.complete
            assert change == expected == read_change(xr.open_zarr(self.output))
            self.needs_overwrite = False
        self.published = change
        self.readers = [self.readers[0], self.readers[-1], (cube, change)]

    @invariant()
    def check_open_readers(self):
        for cube, version in self.readers[:-1]:
            for step, date in enumerate(version):
                with suppress(CubeChangedError):
                    assert read_change(cube.isel(time=[step])) == {date: version[date]}


TestCubeMachine = CubeMachine.TestCase
TestCubeMachine.settings = settings(
    max_examples=6,
    stateful_step_count=8,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # shrinking would take minutes
    suppress_health_check=list(HealthCheck),
)
