"""`replay`: a program with its own models and with new ones, judged by what it prints."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantcli.api.conclude import Judgement, as_baseline, assembled, judged
from quantcli.api.opening import PathLike
from quantcli.api.report import ProgramRecord, Result, RunRecord
from quantcli.config.resolve import ConfigSource, resolve
from quantcli.evaluate.baseline import Baseline, baseline_of
from quantcli.evaluate.job import Request
from quantcli.evaluate.lines import PrintedLines, changed_lines, compare_lines
from quantcli.evaluate.record import FLOOR, LatencyRecord, ModelFile, ModelRecord, Verdict
from quantcli.evaluate.trust import FEWEST_SAMPLES
from quantcli.program.inside.identity import identify
from quantcli.program.launch import ending
from quantcli.program.manifest import RESULT, Entry, is_recording, read_manifest
from quantcli.program.runs import Program, Run
from quantcli.system.errors import InputError, ModelError
from quantcli.system.progress import step

# One run's figures vary by a tenth or so. Beyond these ratios, and by more than these amounts,
# the new models cost the program time or memory.
_SLOWER, _LEAST_SECONDS = 1.25, 1.0
_LARGER, _LEAST_BYTES = 1.25, 20e6


def replay(
    models: PathLike, command: Sequence[str], *, config: ConfigSource = None, **settings: Any
) -> Result:
    """Run `command` with its own models and with those in `models`, and compare its lines.

    `models` is what `calibrate` made from a recording. The program runs several times. If its
    lines change from run to run, or it loads none of the originals, that is an `InputError`.
    """
    resolved, folder = resolve(config, "replay", **settings), Path(models)
    request = Request("replay", resolved, baseline_of(resolved.gates), time.monotonic())
    entries, program = _entries_of(folder), Program(command)
    records = {entry: _as_it_is_now(folder, entry) for entry in entries}

    with step("Running the program with its own models"):
        before = program.run({})
    used = _check_original(before, folder, entries)
    swapped = {x: folder / x.name for x in used if not records[x].unchanged}
    if not swapped:
        raise InputError(f"The program loads only models that are unchanged in {folder}.")
    with step("Running the program with the new models"):
        after = program.run({entry.digest: path for entry, path in swapped.items()})
    if (after.lines, after.code) != (before.lines, before.code):
        for entry, count in _blame(program, before, after, swapped).items():
            records[entry] = records[entry].model_copy(update={"changed_lines": count})

    loaded = tuple(records[entry] for entry in used)
    reference = ModelFile(path=str(folder), bytes=sum(x.bytes_before for x in loaded))
    candidate = ModelFile(path=str(folder), bytes=sum(x.bytes_after or 0 for x in loaded))
    costs = {
        "size_ratio": candidate.bytes / reference.bytes,
        "latency": _cpu_time(before, after),
        "models": loaded,
    }
    measured = compare_lines(before.lines, after.lines).model_copy(update=costs)
    now = as_baseline(request, reference, measured)
    unused = [
        f"The program did not load {entry.name}, so that model is not checked."
        for entry in entries
        if entry not in used and not records[entry].unchanged
    ]
    runs = ProgramRecord(before=_record(before), after=_record(after), runs=program.runs)
    judgement = _judge(request, now, before, after)
    return Result(assembled(request, now, candidate, judgement, unused, program=runs))


def _entries_of(folder: Path) -> list[Entry]:
    if is_recording(folder):
        raise ModelError(f"{folder} is a recording. Give the folder that calibrate makes from it.")
    if not (folder / RESULT).is_file():
        raise ModelError(
            f"{folder} has no {RESULT}. Give the folder that calibrate made from a recording."
        )
    return read_manifest(folder / RESULT)


def _as_it_is_now(folder: Path, entry: Entry) -> ModelRecord:
    """The user may have put another form of the model in its place, or the original."""
    path = folder / entry.name
    found = identify(path, None)
    files = [path, *map(Path, found.data_files.values())] if found else []
    if found is None or not all(file.is_file() for file in files):
        raise ModelError(f"{path} or its external data is missing. Run calibrate again.")
    return ModelRecord(
        name=entry.name,
        bytes_before=entry.bytes,
        bytes_after=sum(file.stat().st_size for file in files),
        unchanged="it is the original" if found.digest == entry.digest else None,
    )


def _check_original(run: Run, folder: Path, entries: Sequence[Entry]) -> list[Entry]:
    """The models that the program has loaded, if its run is one to compare with."""
    if run.code:
        words = f": {run.last_words}" if run.last_words else ""
        raise InputError(
            f"With its own models, the program {ending(run.code)}{words}. Check its arguments."
        )
    used = [entry for entry in entries if entry.digest in run.loaded]
    if not used:
        why = run.why_no_model or (
            "it loads others. Give it the originals that were recorded, and not the new ones."
        )
        raise InputError(f"The program loads none of the models that {folder} is made from: {why}")
    if not any(line.strip() for line in run.lines):
        raise InputError(
            "The program prints nothing on stdout, so there is nothing to compare. "
            "Have it print one line for each answer."
        )
    return used


def _blame(
    program: Program, before: Run, after: Run, swapped: Mapping[Entry, Path]
) -> dict[Entry, int]:
    """How many lines each model changes alone, once the program is known to repeat itself."""
    with step("Checking that the program repeats itself"):
        again = program.run({})
    if (again.lines, again.code) != (before.lines, before.code):
        changes = changed_lines(before.lines, again.lines)
        what = f"line {changes[0][0] + 1} is the first to differ" if changes else ending(again.code)
        raise InputError(
            f"The program's output changes from run to run with its own models ({what}), so there "
            "is no verdict. Fix its seeds and its order, and print times on stderr."
        )
    counts = {}
    for entry, path in swapped.items():
        with step(f"Trying {entry.name} alone"):
            alone = after if len(swapped) == 1 else program.run({entry.digest: path})
        counts[entry] = max(len(changed_lines(before.lines, alone.lines)), int(alone.code != 0))
    return counts


def _record(run: Run) -> RunRecord:
    return RunRecord(
        lines=len(run.lines),
        exit_code=run.code,
        cpu_seconds=run.cpu_seconds,
        peak_bytes=run.peak_bytes,
    )


def _cpu_time(before: Run, after: Run) -> LatencyRecord:
    first, second = 1000 * before.cpu_seconds, 1000 * after.cpu_seconds
    note = "the CPU time of the whole program"
    return LatencyRecord(before_ms=first, after_ms=second, ratio=second / first, note=note)


def _judge(request: Request, now: Baseline, before: Run, after: Run) -> Judgement:
    own, alerts = [], []
    if after.code:
        note = f"with the new models, the program {ending(after.code)}"
        own.append(Verdict(gate="same_exit_code", passed=False, note=note))
        # What a program prints may be the user's data.
        words = f": {after.last_words}" if request.config.show_samples else ""
        alerts.append(f"The models are unusable: {note}{words}. {_remedy(now.models)}")
    gates, thin = judged(request, now, own)
    assert now.task is not None and now.task.agreement is not None
    lost = f"only {now.task.agreement:.1%} of the program's lines stay the same"
    warnings = list(_costs(request, before, after))
    if not alerts and any(gate.gate == FLOOR and not gate.passed for gate in gates):
        alerts.append(
            f"The models are probably unusable: {lost}. {_remedy(now.models)} Lines that hold raw "
            "scores nearly always change, so print answers. To accept a loss, set --min-agreement."
        )
    elif not alerts and now.task.agreement < 1:
        is_low = now.task.agreement < PrintedLines.least_agreement
        if is_low and request.config.gates.min_agreement is None:
            warnings.append(f"The program has changed noticeably: {lost}. {_remedy(now.models)}")
        elif any("agreement" in gate.gate and not gate.passed for gate in gates):
            warnings.append(_remedy(now.models))
    if thin:
        warnings.append(
            f"The evidence is too thin: {thin}. Run the program on at least {FEWEST_SAMPLES} "
            "varied inputs, with a line for each."
        )
    return Judgement(gates, thin, alerts, warnings)


def _remedy(models: Sequence[ModelRecord]) -> str:
    worst = max(models, key=lambda model: model.changed_lines or 0)
    if not worst.changed_lines:
        return "No model changes a line by itself. Calibrate with --tune and a --min-sqnr of 40."
    return (
        f"{worst.name} is most to blame. Calibrate with --tune and a higher --min-sqnr, or keep it "
        f'as it is with `exclude: "{worst.name}: *"`.'
    )


def _costs(request: Request, before: Run, after: Run) -> Iterator[str]:
    seconds = max(_SLOWER * before.cpu_seconds, before.cpu_seconds + _LEAST_SECONDS)
    if after.cpu_seconds > seconds and request.config.gates.max_latency_ratio is None:
        yield (
            f"The program takes {after.cpu_seconds / before.cpu_seconds:.2f} times its CPU time. "
            "If that matters, calibrate with --tune --max-latency 1."
        )
    if after.peak_bytes > max(_LARGER * before.peak_bytes, before.peak_bytes + _LEAST_BYTES):
        yield f"The program needs {after.peak_bytes / before.peak_bytes:.2f} times its memory."
