"""`python -m benchmark.sweep`: the same loads on each of several server configurations."""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import msgspec

from benchmark.display import write_json
from benchmark.in_process import in_process_tokens_per_s
from benchmark.prompts import prompts_for
from benchmark.server_process import running_server
from benchmark.serving import Target
from benchmark.settings import (
    BenchmarkError,
    Load,
    Settings,
    add_settings,
    amount,
    clean_exit,
    count,
)
from benchmark.sweep_report import (
    Configuration,
    GroupLoad,
    Point,
    ServerInfo,
    padding_waste,
    print_collectives,
    print_sweep,
)


class Sweep:
    """Saves after every step, so that a failure or an interrupt loses nothing."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._settings = msgspec.convert(vars(options), Settings)
        self._loads = [Load(concurrency=each) for each in options.concurrency]
        self._loads += [Load(rate=each) for each in options.rate]
        self.configurations: list[Configuration] = []
        # Fail now, not after a server has started.
        prompts_for(self._settings, Load(concurrency=1))
        options.plot.touch()
        options.plot.unlink()  # An earlier sweep's plot would not match this one's JSON.
        self._save()

    def run(self, own_flags: list[str]) -> None:
        name = shlex.join(own_flags) or "common flags"
        log = self._options.output.with_suffix(f".{len(self.configurations) + 1}.log")
        configuration = Configuration(name, self._options.common + own_flags, str(log))
        self.configurations.append(configuration)
        print(f"Starting {name} (log: {log})", flush=True)
        try:
            flags = [*configuration.flags, "--time-collectives"]
            with running_server(flags, log, self._options.start_timeout) as url:
                target = Target(url, self._settings)
                self._measure_over_http(target, configuration)
            if self._options.in_process:
                self._measure_in_process(target.settings, configuration)
        except BenchmarkError as error:
            configuration.error = str(error)
            print(f"  failed: {error}", flush=True)
        finally:
            self._save()

    def _measure_over_http(self, target: Target, configuration: Configuration) -> None:
        configuration.collectives = target.get_json("/server_info", ServerInfo).collectives
        print_collectives(configuration.collectives)
        target.warm_up()
        for load in self._loads:
            target.get("/flush_cache?timeout=20")  # A file's prompts are the same at every load.
            before = target.get_json("/server_info", ServerInfo).internal_states
            point = Point(load, target.measure(load))
            configuration.points.append(point)
            after = target.get_json("/server_info", ServerInfo).internal_states
            point.groups = list(map(GroupLoad.between, before, after))
            point.padding_waste = padding_waste(point.groups)
            self._save()
            print(f"  {load}: {point.summary.output_tokens_per_s:,.0f} tokens/s", flush=True)
        if not any(point.summary.completed for point in configuration.points):
            raise BenchmarkError("every request failed")

    def _measure_in_process(self, settings: Settings, configuration: Configuration) -> None:
        for point in configuration.points:
            rate = in_process_tokens_per_s(configuration.flags, settings, point.load)
            point.in_process_tokens_per_s = rate
            point.share_of_in_process = point.summary.output_tokens_per_s / rate
            self._save()
            print(f"  {point.load}, in process: {rate:,.0f} tokens/s", flush=True)

    def _save(self) -> None:
        report = {"settings": self._settings, "configurations": self.configurations}
        write_json(self._options.output, report)

    def show(self) -> None:
        print_sweep(self.configurations)
        if any(each.points for each in self.configurations):
            from benchmark.plot import save_plot

            save_plot(self.configurations, shlex.join(self._options.common), self._options.plot)
            print(f"Wrote {self._options.plot}")
        print(f"Wrote {self._options.output}", flush=True)


def _attach_server_flags(words: Iterator[str]) -> Iterator[str]:
    """Without the `=`, argparse takes a value such as `--use-ray` for a flag of ours."""
    for word in words:
        value = next(words, None) if word == "--server" else None
        yield word if value is None else f"{word}={value}"


def parse_options(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmark.sweep",
        usage="%(prog)s [--server FLAGS]... (--concurrency N... | --rate R...) -- COMMON_FLAGS",
        description="Start each configuration of the server in turn, and run each load on it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--server", action="append", metavar="FLAGS", help="one configuration; may be repeated")
    loads = parser.add_mutually_exclusive_group(required=True).add_argument
    loads("--concurrency", type=count, nargs="+", default=[], metavar="N", help="in flight")
    loads("--rate", type=amount, nargs="+", default=[], metavar="R", help="arrivals a second")
    add("--in-process", action="store_true", help="also run each concurrency on runtime.Engine")
    add("--start-timeout", type=amount, default=1800, metavar="SECONDS", help="for one server")
    add("--output", type=Path, default=Path("sweep.json"), help="the JSON; logs go beside it")
    add("--plot", type=Path, help="a .png or .svg; unset is a PNG beside the JSON")
    add_settings(parser)
    end = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(list(_attach_server_flags(iter(argv[:end]))))
    options.common = list(argv[end + 1 :])
    try:
        options.server = [shlex.split(flags) for flags in options.server or [""]]
    except ValueError as error:
        parser.error(f"argument --server: {error}")
    for word in (word for flags in (options.common, *options.server) for word in flags):
        if word.partition("=")[0] in ("--api-key", "--admin-api-key"):
            parser.error("reports show the flags, so put keys in --config and in OPENAI_API_KEY")
    options.plot = options.plot or options.output.parent / f"{options.output.stem}.png"
    if options.plot.suffix.lower() not in (".png", ".svg"):
        parser.error(f"--plot must end in .png or .svg, got {options.plot}")
    if options.in_process and (options.rate or options.chat):
        parser.error("--in-process cannot be used with --rate or --chat")
    if find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib, which comes with Lockstep's `bench` extra")
    return options


def main() -> None:
    options = parse_options(sys.argv[1:])
    with clean_exit():
        sweep = Sweep(options)
        try:
            for flags in options.server:
                sweep.run(flags)
        finally:
            sweep.show()
        if failed := sum(each.error is not None for each in sweep.configurations):
            raise BenchmarkError(f"{failed} of {len(options.server)} configurations failed")


if __name__ == "__main__":
    main()
