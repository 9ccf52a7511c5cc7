"""OpenVINO's options. The properties are those of its CPU plug-in, which has them under the same names in capitals."""

from enginetune.backends.context import TuningContext
from enginetune.backends.options.conditions import condition
from enginetune.backends.options.option import DEFAULT, SWITCH, Option, OptionStage, one_of, whole_number
from enginetune.backends.options.shared import PAD_LENGTHS, thread_counts


def _stream_counts(context: TuningContext) -> tuple[str, ...]:
    """Returns numbers of streams up to the calls in flight. A further one would only keep cores from the others."""
    return tuple(str(calls) for calls in context.concurrency if calls > 1)


def _streams_for(counts: tuple[str, ...], calls: int) -> str:
    return str(calls)


_PARALLEL_CALLS = condition("several calls in flight", _stream_counts)

HINT = Option(
    "performance_hint",
    OptionStage.SESSION,
    "Whether OpenVINO arranges its threads for one call at a time or for many",
    takes=one_of("LATENCY", "THROUGHPUT"),
    default="LATENCY",
    searched_with=(_PARALLEL_CALLS,),
)
STREAMS = Option(
    "num_streams",
    OptionStage.SESSION,
    "How many calls run side by side, each on its share of the threads",
    takes=whole_number(1, 1024).or_default(),
    default=DEFAULT,
    searched_with=(_PARALLEL_CALLS,),
    searched_values=_stream_counts,
    for_parallel_calls=_streams_for,
)
THREADS = Option(
    "inference_num_threads",
    OptionStage.SESSION,
    "The threads of all streams together. 0 leaves that to OpenVINO",
    takes=whole_number(0, 4096),
    searched_values=thread_counts,
    first_guess=lambda context: thread_counts(context)[0],
)
HYPER_THREADING = Option(
    "enable_hyper_threading",
    OptionStage.SESSION,
    "Uses both threads of a core. For latency OpenVINO uses one",
    takes=SWITCH.or_default(),
    default=DEFAULT,
    first_guess="1",
)
PINNING = Option(
    "enable_cpu_pinning", OptionStage.SESSION, "Ties each thread to a core", takes=SWITCH.or_default(), default=DEFAULT
)

PROPERTIES = (HINT, STREAMS, THREADS, HYPER_THREADING, PINNING)
ALL = (*PROPERTIES, PAD_LENGTHS)
