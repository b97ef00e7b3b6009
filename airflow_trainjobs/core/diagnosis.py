"""What a failed job's last lines show of why it failed, and of which replica failed first."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from airflow_trainjobs.core.usage import Sample

CLOCK_SLACK = 1  # seconds by which two replicas' clocks may differ
NAN_LOSS = "nan_loss"
_RANK_PREFIX = r"(?:\[[^\]]{1,30}\]:? ?)?"


class Rule(NamedTuple):
    pattern: str
    meaning: str
    fix: str


# A cause comes before what it may bring about: a rank that runs out of memory makes the others' collectives time out.
RULES = {
    "gpu_out_of_memory": Rule(
        r"Error: (CUDA|HIP) out of memory|CUDA error: out of memory|Cuda failure \d* ?'out of memory'"
        r"|CUBLAS_STATUS_ALLOC_FAILED|OOM when allocating tensor.*GPU|Error: RESOURCE_EXHAUSTED: Out of memory while",
        "A GPU ran out of memory",
        "Lower the batch size, use mixed precision or gradient checkpointing, or ask for a larger GPU. "
        "memory= does not change a GPU's memory.",
    ),
    "device_side_assert": Rule(
        r"CUDA error: device-side assert triggered",
        "An assertion failed on the GPU",
        "Look for a label or a token id that is out of range. Add CUDA_LAUNCH_BLOCKING=1 to env= for the true line.",
    ),
    "shared_memory_full": Rule(
        r"(insufficient|out of) shared memory|unable to (write to file|allocate shared memory).{0,20}</torch_"
        r"|Error while (creating|attaching to) shared memory segment|No space left on device.{0,40}/dev/shm",
        "/dev/shm is full",
        "Use fewer data loader workers or smaller batches, or give the job a larger /dev/shm.",
    ),
    "disk_full": Rule(
        r"(Error|error|ERROR)\b.{0,200}(No space left on device|Disk quota exceeded)|: No space left on device",
        "A disk is full",
        "Free some space, keep fewer checkpoints, or give the job a larger disk.",
    ),
    "missing_module": Rule(
        rf"^{_RANK_PREFIX}ModuleNotFoundError: No module named|python[\d.]*: No module named",
        "A module is missing",
        "Add its package to requirements= or to the image. If it is your own, check code= and exclude=.",
    ),
    "nccl_duplicate_gpu": Rule(
        r"Duplicate GPU detected",
        "NCCL found two ranks on one GPU",
        "Give each process a whole GPU with gpus=, and have it choose the one numbered LOCAL_RANK.",
    ),
    "nccl_timeout": Rule(
        r"Watchdog caught collective operation timeout",
        "An NCCL collective timed out",
        "A rank was late, or skipped it. Set stall_timeout= below NCCL's timeout, to be told which and where.",
    ),
    "nccl_error": Rule(
        r"nccl(System|Internal|Remote|UnhandledCuda)Error|ncclInvalid(Usage|Argument)|Error: NCCL error",
        "NCCL failed",
        "Add NCCL_DEBUG=INFO to env= for the reason. Between machines, check NCCL_SOCKET_IFNAME and the firewall.",
    ),
    NAN_LOSS: Rule(
        r"(?i:loss\w{0,20}['\"]?( is| became)?\s{0,3}[=:]?\s{0,3}(['\"]|tensor\()?-?nan\b|\bnan loss detected)",
        "The loss became NaN",
        "Lower the learning rate, clip the gradients, or check the data for NaN.",
    ),
}
_PATTERNS = {name: re.compile(rule.pattern) for name, rule in RULES.items()}
_ERROR = re.compile(_RANK_PREFIX + r"[A-Za-z_][\w.]{0,100}(Error|Exception)(: |$)")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_ECHO = re.compile(r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError|DataLoader work")
_LOST_PEER = re.compile(
    r"gloo.{0,200}(Connection (closed|reset) by peer|Read error)|Connection closed by peer \[|ncclRemoteError"
    r"|remote process exited|DistNetworkError|RendezvousConnectionError|Watchdog caught collective operation timeout"
)
_STEP = re.compile(r"(?i:step|epoch) \d")
_BAR = re.compile(r"\d%\||\dit/s|\ds/it")
_BARS_AT_EXIT = 3
_NUMBER_FOR_LOSS = re.compile(r"(?i:loss\w{0,20}['\"]?\s{0,3}[=:]?\s{0,3}['\"]?-?\d)")


@dataclass(frozen=True)
class Diagnosis:
    name: str
    evidence: str

    def describe(self) -> str:
        return f"{RULES[self.name].meaning if self.name in RULES else self.name}: {self.evidence}"


@dataclass(frozen=True)
class ReplicaEvidence:
    """What one replica's last lines show."""

    diagnosis: Diagnosis | None = None
    lost_its_peer: bool = False
    has_raised: bool = False


def diagnose(lines: Sequence[str]) -> Diagnosis | None:
    """Only an error that ended the program counts, and not one that it got over."""
    for name, pattern in _PATTERNS.items():
        at = next((index for index in reversed(range(len(lines))) if pattern.search(lines[index])), None)
        if at is None:
            continue
        later = lines[at + 1 :]
        has_recovered = any(map(_NUMBER_FOR_LOSS.search, later)) if name == NAN_LOSS else _went_on(lines[at], later)
        if not has_recovered:
            return Diagnosis(name, _quote(lines[at], pattern))
    return None


def _went_on(line: str, later: Sequence[str]) -> bool:
    is_chained = False
    is_last_bar = sum(1 for text in later if _BAR.search(text)) <= _BARS_AT_EXIT
    for text in later:
        if text.startswith("wandb:") or (is_last_bar and _BAR.search(text)):
            continue  # printed as the program exits
        is_chained = is_chained or bool(_CHAINED.search(text))
        if _STEP.match(text) or _NUMBER_FOR_LOSS.search(text):
            return True
        is_known = _ECHO.search(text) or any(pattern.search(text) for pattern in (_LOST_PEER, *_PATTERNS.values()))
        # The line may be a warning that came before the error itself.
        if _ERROR.match(text) and not (is_chained or is_known) and _ERROR.match(line):
            return True
    return False


def _quote(line: str, pattern: re.Pattern[str]) -> str:
    found = pattern.search(line)
    start = found.start() if found and found.start() > 120 else 0
    return line[start : start + 200].strip()


def _lost_its_peer(lines: Sequence[str]) -> bool:
    """With several processes on a replica, the first error is the one that tells."""
    for line in lines[-80:]:
        if _LOST_PEER.search(line):
            return True
        if _ERROR.match(line):
            return False
    return False


def examine(lines: Sequence[str]) -> ReplicaEvidence:
    return ReplicaEvidence(diagnose(lines), _lost_its_peer(lines), any(map(_ERROR.match, lines[-15:])))


def first_to_fail(blamed: str, findings: Mapping[str, ReplicaEvidence], samples: Mapping[str, Sample]) -> str:
    """A platform blames whichever replica ended first. One that crashes can take longer to end than its peers do."""
    times = {name: sample.failed_at for name, sample in samples.items() if sample.failed_at}
    others = [name for name, found in findings.items() if name != blamed and not found.lost_its_peer]
    first = min((name for name in others if name in times), key=times.__getitem__, default=None)
    if findings.get(blamed, ReplicaEvidence()).lost_its_peer:
        return first or next((name for name in others if findings[name].has_raised), blamed)
    return first if first and blamed in times and times[first] < times[blamed] - CLOCK_SLACK else blamed
