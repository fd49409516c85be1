"""`check`: whether this environment can use a bundle."""

from __future__ import annotations

import sys

import click

from kernelcache._cli import output
from kernelcache._cli.shipping import transfers
from kernelcache._host import profiles
from kernelcache._host.settings import parse_target, urls
from kernelcache._reports.entries import tiers
from kernelcache._reports.failure import refuse_bad_variables
from kernelcache._reports.forecast import verdict
from kernelcache._reports.forecast.host import Host


@click.command()
@click.argument("bundle")
@click.option("--target", type=parse_target, metavar="ARCH", help="As on this GPU, such as sm_90a.")
@click.option(
    "--device", type=profiles.named, metavar="GPU", help="As on this model, such as h100."
)
@output.json_option
def check(bundle: str, target: str | None, device: profiles.Profile | None, as_json: bool) -> None:
    """Say which entries of a bundle will miss here, and why. The status is 1 if any will.

    BUNDLE is a path, a URL or a folder. No job runs, and no compiler is imported.

    The JSON has `bundle`, `fits`, `entries`, `fitting`, `unchecked`, and `misses`: a list of
    `cause`, `entries`, `cost_ms`, `functions` and `traces_only`.
    """
    if device and target and not device.fits(target):
        raise click.UsageError(f"{device.name} is {device.arch}, not {target}. Leave out --target.")
    refuse_bad_variables("target", "trust_toolchain")
    keys = transfers.checked_keys()
    found = verdict.check(tiers.named(bundle), Host(target, device), keys)
    is_good = bool(found.entries) and not found.misses
    if as_json:
        output.print_json({"bundle": urls.shown(bundle), "fits": is_good, **found.as_dict()})
    else:
        output.line((f"{urls.shown(bundle)}: {found}.", "green" if is_good else "bold"))
        for group in found.misses:
            output.line((f"  {group}", "yellow" if group.traces_only else "red"))
        output.line((f"Not checked: {'; '.join(found.unchecked)}.", "dim"))
    if not is_good:
        sys.exit(1)
