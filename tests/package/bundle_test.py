"""The GPU bundle's scheduling, limits and reports, with fake stages, and its list of stages.

usage: python3 tests/package/bundle_test.py
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[2] / "benchmarks/gpu/bundle"
sys.path.insert(0, str(BUNDLE))

import stages  # noqa: E402
from scheduler import GRACE_SECONDS, SECONDS, Scheduler, Stage, Wave  # noqa: E402


def shell(layer, script, **more):
    return Stage(layer, "fake", ["sh", "-c", script], **more)


def wave(*members, seconds=30, width=4):
    return Wave(list(members), seconds, "all.log", width)


def has_ended(pid):
    for _ in range(500):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


class InAFolder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(self.folder))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))


class Scheduling(InAFolder):
    def outcomes(self, *waves, seconds=60, patience=1):
        self.scheduler = Scheduler(self.folder, patience)
        self.scheduler.run(waves, seconds)
        return [(result.outcome, result.why) for result in self.scheduler.results]

    def test_a_wave_runs_side_by_side_and_ends_before_the_next(self):
        meet = "touch {}; until [ -e {} ]; do sleep 0.01; done; sleep 0.1; touch {}"
        first = wave(shell("a", meet.format("a", "b", "x")), shell("b", meet.format("b", "a", "y")))
        second = wave(shell("c", "[ -e x -a -e y ]"))
        self.assertEqual(self.outcomes(first, second), [("ok", "")] * 3)

    def test_a_wave_keeps_to_its_width(self):
        alone = shell("a", "mkdir lock && sleep 0.1 && rmdir lock")
        self.assertEqual(self.outcomes(wave(alone, alone, width=1)), [("ok", "")] * 2)

    def test_a_failure_names_its_layer_and_stops_nothing(self):
        broken = shell("cuDNN", "echo no engine; exit 3", meaning="Reinstall it.")
        absent = Stage("tool", "fake", ["./absent"])
        found = self.outcomes(
            wave(shell("driver", "true")),
            wave(broken, shell("NVRTC", "kill -ABRT $$"), absent),
            wave(shell("step", "true")),
        )
        self.assertEqual([o for o, _ in found], ["ok", "FAILED", "FAILED", "FAILED", "ok"])
        summary = (self.folder / "summary.txt").read_text()
        for part in (
            "cuDNN: fake (status 3)",
            "no engine",
            "Reinstall it.",
            "(signal 6)",
            "absent",
        ):
            self.assertIn(part, summary)
        self.assertIn("did not pass: cuDNN.\n2 passed, 3 failed, 0 skipped\n", summary)

    def test_a_stage_that_tests_nothing_does_not_pass(self):
        found = self.outcomes(
            wave(
                shell("a", "echo 1 test", proof="[1-9] test"),
                shell("b", "echo 0 tests", proof="[1-9] test"),
                shell("c", "echo 0 tests", proof="[1-9] test", may_skip=True),
            )
        )
        self.assertEqual(found, [("ok", ""), ("FAILED", "it tested nothing"), ("SKIPPED", "")])

    def test_a_hang_is_ended_with_all_that_it_started_and_keeps_its_output(self):
        script = "trap '' TERM; set -m; sleep 600 & echo $! >child; echo so far; wait"
        hang = Stage("a", "fake", ["bash", "-c", script])
        found = self.outcomes(wave(hang, seconds=1), wave(shell("b", "true")))
        self.assertEqual(found, [("FAILED", "no end within 1 s"), ("ok", "")])
        self.assertTrue(has_ended(int(Path("child").read_text())))
        self.assertIn("so far", Path("all.log").read_text())

    def test_the_whole_has_a_limit_too(self):
        found = self.outcomes(
            wave(shell("a", "exec sleep 600")), wave(shell("b", "true")), seconds=GRACE_SECONDS + 1
        )
        self.assertEqual(found, [("FAILED", "no end within 1 s"), ("NOT RUN", "out of time")])
        self.assertEqual(len(self.scheduler.failures()), 2)

    def test_a_stage_is_told_its_time(self):
        found = self.outcomes(wave(shell("a", f"[ {SECONDS} = 21 ]"), seconds=7), patience=3)
        self.assertEqual(found, [("ok", "")])

    def test_a_log_is_begun_afresh_and_keeps_both_ends_of_a_flood(self):
        Path("all.log").write_text("an earlier run")
        self.outcomes(wave(shell("a", "echo first; head -c 20000000 /dev/zero; echo last")))
        log = Path("all.log").read_text()
        self.assertLess(len(log), 200_000)
        self.assertRegex(log, r"(?s)\A== ok.*first.*last")


class TheStages(InAFolder):
    def setUp(self):
        super().setUp()
        cases = ["Gpu/Layer.Driver", "Gpu/KernelConformance.Fills", "Gpu/New.Case"]
        Path("gpu_test.cases").write_text("\n".join(cases))
        self.host = stages.Host(self.folder, self.folder, self.folder, "cuda")

    def waves(self, parts):
        return [wave for part in parts.values() for wave in part(self.host)]

    def test_they_go_from_the_smallest_part_to_the_whole(self):
        layers = [stage.layer for wave in self.waves(stages.DEFAULT) for stage in wave.stages]
        order = ["driver", "cuDNN", "kernels", "step", "captured step", "race", "pipeline"]
        self.assertEqual(sorted(order, key=layers.index), order)

    def test_a_case_that_is_new_in_gpu_test_runs(self):
        names = [stage.name for wave in self.waves(stages.DEFAULT) for stage in wave.stages]
        self.assertIn("New.Case", names)

    def test_the_race_has_its_time_even_if_every_wave_before_it_hangs(self):
        waves = self.waves(stages.DEFAULT)
        race = [wave.log for wave in waves].index("race.md")
        seconds = sum(wave.seconds + GRACE_SECONDS for wave in waves[: race + 1])
        self.assertLessEqual(seconds, stages.DEFAULT_SECONDS)
        self.assertLess(stages.DEFAULT_SECONDS, 8 * 60)
        self.assertLess(stages.NAMED_SECONDS, 9 * 60)

    def test_what_is_timed_has_the_gpu_to_itself(self):
        for each in self.waves(stages.DEFAULT | stages.LONG):
            if any(stage.layer in ("race", "calibration") for stage in each.stages):
                self.assertEqual(len(each.stages), 1)

    def test_all_parts_together_write_at_most_8_files(self):
        logs = {wave.log for wave in self.waves(stages.DEFAULT | stages.LONG)}
        self.assertLessEqual(len(logs | {"summary.txt", "cluster.textproto"}), 8)

    def test_each_rank_passes_for_a_host(self):
        def host_of(rank):
            environment = os.environ | {"OMPI_COMM_WORLD_RANK": rank}
            command = [BUNDLE / "as-own-host", "printenv", "NCCL_HOSTID"]
            return subprocess.check_output(command, env=environment)

        self.assertNotEqual(host_of("0"), host_of("1"))


if __name__ == "__main__":
    result = unittest.main(exit=False).result
    failed = len(result.failures + result.errors)
    print(f"{result.testsRun - failed} passed, {failed} failed")
    sys.exit(0 if result.wasSuccessful() else 1)
