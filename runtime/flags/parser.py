"""The server's flags, under SGLang's names. `Engine` takes the same ones as keywords."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from model_executor.speculative.kinds import DRAFT_KINDS
from model_executor.weights.formats.assignment import QUANTIZATIONS
from runtime import __version__
from runtime.chat.reasoning import REASONING_FORMATS
from runtime.chat.tool_formats import TOOL_FORMATS
from runtime.flags import values
from runtime.flags.foreign import (
    ATTENTION_KERNELS,
    SAFETENSORS_LOADERS,
    OwnOrAuto,
    add_foreign_flags,
)
from runtime.flags.refusals import Parser, problems_of
from runtime.flags.values import positive_int, token_count
from scheduler.config import WritePolicy

KEY_FLAGS = ("api_key", "admin_api_key")  # These flags' values are never logged or reported.


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """The parser's actions by keyword, such as `tp_size`, with an entry for each alias."""
    return {
        flag.lstrip("-").replace("-", "_"): action
        for flag, action in parser._option_string_actions.items()
        if action.dest not in ("help", "version")  # These two would end the program.
    }


def build_parser(module: str, description: str) -> argparse.ArgumentParser:
    parser = Parser(
        prog=f"python -m {module}",
        usage="%(prog)s --model-path MODEL [flags]",
        description=description,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lockstep {__version__}")

    def group(title: str) -> Callable[..., None]:
        flags = parser.add_argument_group(title)

        def add(names: str, help: str, **options: Any) -> None:
            if not options:
                options = {"action": "store_true"}
            elif options.get("default") is not None:
                help += " (default: %(default)s)"
            if options.get("type") in (positive_int, token_count, values.chunk, values.index):
                options["metavar"] = "N"
            elif options.get("type") is values.seconds:
                options["metavar"] = "SECONDS"
            flags.add_argument(*names.split(), help=help, **options)

        return add

    add = group("model")
    add("--model-path --model", "a folder, or a name on the Hugging Face hub", default=None)
    add("--revision", "the hub model's branch, tag or commit; unset is main", default=None)
    add("--tokenizer-path", "a folder or hub name, if not the model's", default=None)
    add("--skip-tokenizer-init", "take and return token ids only")
    add("--trust-remote-code", "let the tokenizer run code that comes with it")
    add("--served-model-name", "the name in responses, if not the model path", default=None)
    add(
        "--load-format",
        "dummy gives random weights",
        action=OwnOrAuto,
        own=["auto", "safetensors", "dummy"],
        foreign=SAFETENSORS_LOADERS,
        default="auto",
    )
    dtypes = ["auto", "bfloat16", "float16", "float32"]
    add("--dtype", "auto is float32 on a CPU", type=values.dtype, choices=dtypes, default="auto")
    add("--quantization", "fp8 converts an unquantised checkpoint", choices=QUANTIZATIONS)
    add(
        "--kv-cache-dtype",
        "auto is --dtype",
        type=values.dtype,
        choices=["auto", "bfloat16", "fp8_e4m3"],
        default="auto",
    )
    add("--device", "auto prefers a GPU", choices=["auto", "cuda", "cpu"], default="auto")
    add(
        "--context-length --context-len",
        "the longest sequence, if below the model's",
        type=token_count,
    )
    add("--random-seed", "seeds the requests that bring no seed", type=int, metavar="N")
    add(
        "--json-model-override-args",
        "keys to replace in config.json",
        type=values.json_object,
        metavar="JSON",
    )
    add(
        "--sampling-defaults",
        "for OpenAI's routes; model reads generation_config.json",
        choices=["model", "openai"],
        default="model",
    )

    add = group("chat")
    add("--chat-template", "a Jinja file, if not the tokenizer's own", metavar="FILE")
    add(
        "--tool-call-parser",
        "how the model writes calls; auto reads the chat template",
        choices=["auto", *TOOL_FORMATS],
        default="auto",
    )
    add(
        "--reasoning-parser",
        "return thinking as reasoning_content",
        choices=["auto", *REASONING_FORMATS],
    )

    add = group("serving")
    add("--config", "a YAML file of flags, which the command line overrides", metavar="FILE")
    add("--host", "the address to listen on", default="127.0.0.1")
    add("--port", "0 takes any free port", type=values.port, default=30000)
    add("--api-key", "for all routes but probes and metrics", type=values.key, metavar="KEY")
    add("--admin-api-key", "for the routes that change the server", type=values.key, metavar="KEY")
    add("--incremental-streaming-output --stream-output", "/generate streams only what is new")
    levels = ["debug", "info", "warning", "error", "critical"]
    add("--log-level", "what to log", type=str.lower, choices=levels, default="info")
    add(
        "--watchdog-timeout",
        "a rank that is stuck this long ends all",
        type=values.seconds,
        default=300,
    )
    add(
        "--allowed-origins",
        "the origins whose web pages may call the server; unset is none",
        type=values.origin,
        nargs="+",
        metavar="ORIGIN",
    )

    add = group("request logs and traces")
    add("--log-requests", "write a line for each HTTP call")
    add(
        "--log-requests-level",
        "1 adds sampling settings, 2 the start and end of each text, and 3 whole texts",
        type=int,
        choices=range(4),
        default=2,
    )
    add("--log-requests-format", "a line's form", choices=["text", "json"], default="text")
    add(
        "--log-requests-target",
        "stdout, or folders for a file",
        nargs="+",
        default=["stdout"],
        metavar="TARGET",
    )
    add("--enable-trace", "export OpenTelemetry spans; it needs the tracing extra")
    add(
        "--otlp-traces-endpoint",
        "the collector's HOST:PORT or URL",
        default="localhost:4317",
        metavar="ADDRESS",
    )

    add = group("reinforcement learning")
    add("--weight-version", "the first weights' name in replies", default="default", metavar="NAME")
    add(
        "--weight-update-timeout",
        "the longest wait for a trainer to join or to broadcast",
        type=values.seconds,
        default=120,
    )
    add("--enable-memory-saver", "let the weights' and the cache's memory be released")
    add("--enable-weights-cpu-backup", "keep released weights in host memory")
    add("--enable-return-routed-experts", "keep each token's experts, for requests that ask")

    add = group("capacity")
    add(
        "--mem-fraction-static --mem-fraction --mem-frac",
        "the share of memory for weights and the KV pool; unset keeps the peak under 0.9 of a GPU",
        type=values.fraction,
        metavar="FRACTION",
    )
    add("--max-total-tokens", "a cap on each attention group's KV pool", type=token_count)
    add(
        "--max-running-requests",
        "over all attention groups; unset is 256 a group",
        type=positive_int,
    )
    add(
        "--max-queued-requests",
        "the most that may wait for room",
        type=values.index,
        default=65_536,
    )
    add(
        "--chunked-prefill-size",
        "tokens a step; -1 is the context length",
        type=values.chunk,
        default=8192,
    )
    add("--page-size", "tokens in a KV page", type=positive_int, default=16)
    add("--disable-radix-cache", "never reuse a prefix")
    add("--enable-priority-scheduling", "serve calls with a higher `priority` first")
    add("--schedule-low-priority-values-first", "serve a lower `priority` first instead")

    add = group("the host tier")
    add("--enable-hierarchical-cache", "keep evicted prefixes in pinned host memory")
    add(
        "--hicache-ratio",
        "its size over the KV pool's",
        type=values.positive,
        default=2.0,
        metavar="RATIO",
    )
    add(
        "--hicache-size",
        "its gigabytes a rank; 0 leaves that to the ratio",
        type=values.checked(float, "0 to 1e6 gigabytes", lambda size: 0 <= size <= 1e6),
        default=0,
        metavar="GB",
    )
    add(
        "--hicache-write-policy",
        "copy a page once it is cached, once it is hit again, or when it is evicted",
        choices=get_args(WritePolicy),
        default="write_through",
    )

    add = group("parallelism")
    add(
        "--tp-size --tp --tensor-parallel-size",
        "the ranks of a replica",
        type=positive_int,
        default=1,
    )
    add(
        "--dp-size --dp --data-parallel-size",
        "the number of replicas",
        type=positive_int,
        default=1,
    )
    add("--enable-dp-attention", "form --dp-size attention groups instead of replicas")
    add(
        "--attn-dp-size --attention-data-parallel-size",
        "the number of attention groups: the two flags above in one",
        type=positive_int,
    )
    add(
        "--ep-size --ep --expert-parallel-size",
        "ways to split by expert",
        type=positive_int,
        default=1,
    )
    add(
        "--moe-dense-tp-size",
        "1 replicates dense MLPs instead of splitting them",
        type=positive_int,
    )
    add(
        "--prefill-delayer-max-delay-passes",
        "steps that a prefill may wait for other groups to have one; 0 never waits",
        type=values.index,
        default=8,
    )
    add(
        "--gpu-ids",
        "one a rank; a repeated id shares that GPU",
        type=values.gpu_ids,
        metavar="0,0,1,1",
    )
    add("--base-gpu-id", "the first GPU of a node, without --gpu-ids", type=values.index, default=0)

    add = group("disaggregation")
    add(
        "--disaggregation-mode",
        "serve only this half of each call; it needs the nixl extra",
        choices=["null", "prefill", "decode"],
        default="null",
    )
    add("--disaggregation-transfer-backend", "what moves pages", choices=["nixl"], default="nixl")
    add(
        "--disaggregation-bootstrap-port",
        "where a prefill server waits for decode servers; 0 takes any free port",
        type=values.port,
        default=8998,
        metavar="PORT",
    )
    add(
        "--disaggregation-timeout",
        "how long a call's half waits for the other, or for its pages",
        type=values.seconds,
        default=300,
    )

    add = group("several nodes")
    add("--use-ray", "run each rank as an actor on a Ray cluster")
    add("--nnodes", "the number of nodes, which share the ranks", type=positive_int, default=1)
    add("--node-rank", "this node; node 0 takes the requests", type=values.index, default=0)
    add(
        "--dist-init-addr --nccl-init-addr",
        "where node 0 waits for the others",
        type=values.address,
        metavar="HOST:PORT",
    )
    add("--dist-secret-file", "the nodes' secret, if not in $LOCKSTEP_SECRET", metavar="FILE")
    add(
        "--dist-timeout", "how long to wait for nodes, or for Ray", type=values.seconds, default=600
    )
    add("--time-collectives", "time the links between ranks, before loading weights")

    add = group("graphs and kernels")
    add(
        "--graph-backend",
        "auto is cuda on a GPU and off on a CPU; static pads like cuda but records nothing",
        choices=["auto", "cuda", "static", "off"],
        default="auto",
    )
    add(
        "--cuda-graph-bs --cuda-graph-bs-decode",
        "batch sizes to capture",
        type=positive_int,
        nargs="+",
    )
    add("--cuda-graph-max-bs --cuda-graph-max-bs-decode", "the largest of them", type=positive_int)
    add("--cuda-graph-bs-prefill", "token counts to capture", type=positive_int, nargs="+")
    add("--cuda-graph-max-bs-prefill", "the largest of them", type=positive_int)
    for phase in ("decode", "prefill"):
        add(
            f"--cuda-graph-backend-{phase}",
            f"disabled captures no {phase} graphs; the others keep Lockstep's own kind",
            choices=["full", "breakable", "disabled"],
        )
    add("--disable-cuda-graph", "the same as --graph-backend off")
    add("--disable-decode-cuda-graph", "capture no full graphs")
    add(
        "--disable-prefill-cuda-graph --disable-piecewise-cuda-graph", "capture no breakable graphs"
    )
    add(
        "--attention-backend",
        "for prefill on a GPU; auto is flashinfer for the shapes that it has",
        action=OwnOrAuto,
        own=["auto", "flashinfer", "triton"],
        foreign=ATTENTION_KERNELS,
        default="auto",
    )
    add("--disable-custom-all-reduce", "use NCCL for small all-reduces too, and not peer memory")
    add("--enable-deterministic-inference", "slower, but no batch or cache changes a result")

    add = group("speculative decoding")
    add(
        "--speculative-algorithm --speculative-algo",
        "the kind of draft",
        type=str.upper,
        choices=[*DRAFT_KINDS],
    )
    add(
        "--speculative-draft-model-path --speculative-draft-model",
        "a folder or hub name; MTP needs none",
        default=None,
    )
    add("--speculative-draft-model-revision", "like --revision, for the draft", default=None)
    add("--speculative-num-steps", "tokens proposed a round; unset is 3", type=positive_int)
    add(
        "--speculative-num-draft-tokens",
        "tokens verified a round: the proposals plus one",
        type=positive_int,
    )
    add(
        "--speculative-dflash-block-size",
        "DFLASH's proposals plus one; unset is the draft's own",
        type=positive_int,
    )
    add(
        "--speculative-dspark-block-size",
        "DSPARK's proposals; unset is the draft's own",
        type=positive_int,
    )
    add("--speculative-adaptive", "decode plainly while speculation is measured to be slower")
    add(
        "--speculative-eagle-topk",
        "accepted: proposals form a chain",
        type=values.checked(int, "1, since trees of proposals are not supported", lambda k: k == 1),
    )
    add_foreign_flags(parser)
    return parser


def parse_flags(
    argv: Sequence[str], parser: argparse.ArgumentParser | None = None
) -> argparse.Namespace:
    parser = parser or _server_parser()
    finder = Parser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?")
    if (path := finder.parse_known_args(argv)[0].config) is None:
        return parser.parse_args(argv)
    from runtime.flags.config_file import read_flag_file  # YAML is slow to import.

    stored, faults = read_flag_file(path, _actions(parser))
    if faults := faults + problems_of(parser, _as_arguments(stored)):
        in_file = f"--config {path}: {'; '.join(faults)}"
        parser.error("; ".join([*problems_of(parser, argv), in_file]))
    return parser.parse_args(argv, parser.parse_args(_as_arguments(stored)))


def flags_from_keywords(keywords: Mapping[str, Any], **defaults: Any) -> argparse.Namespace:
    """Parse `tp_size=2` as `--tp-size 2`, so that both get the same checks."""
    parser = _server_parser()
    parser.set_defaults(**defaults)
    known = _actions(parser)
    argv = _as_arguments({name: value for name, value in keywords.items() if name in known})
    if unknown := [f"unrecognized keyword: {name}" for name in keywords if name not in known]:
        parser.error("; ".join([*problems_of(parser, argv), *unknown]))
    return parse_flags(argv, parser)


def _server_parser() -> argparse.ArgumentParser:
    return build_parser("runtime.launch_server", "Serve a language model over HTTP.")


def _as_arguments(keywords: Mapping[str, Any]) -> list[str]:
    argv = []
    for name, value in keywords.items():
        flag = f"--{name.replace('_', '-')}"
        value = value.tolist() if hasattr(value, "tolist") else value  # From NumPy.
        if value is None or value is False or value == []:
            continue
        if value is True:
            argv.append(flag)
        elif isinstance(value, list | tuple):
            items = [str(item) for item in value]
            argv += [flag, ",".join(items)] if name == "gpu_ids" else [flag, *items]
        else:
            argv.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return argv
