"""python -m nzpass check"""

import argparse

import torch

from nzpass.check import check

parser = argparse.ArgumentParser(prog="python -m nzpass")
command = parser.add_subparsers(required=True).add_parser(
    "check", help="compare every kernel with eager on this machine, and time the main ones"
)
command.add_argument("--device", help="such as cpu or cuda:1; by default a GPU, if there is one")
command.add_argument(
    "--power",
    type=int,
    choices=range(4, 31),
    metavar="N",
    help="time 2^N elements; by default 24 on a GPU and 22 on the CPU",
)
given = parser.parse_args()
try:
    device = torch.empty(
        0, device=given.device or torch.accelerator.current_accelerator(True) or "cpu"
    ).device
except (RuntimeError, AssertionError) as error:  # torch raises the second for a build without CUDA
    parser.error(f"torch cannot use the device {given.device}: {str(error).splitlines()[0]}")
raise SystemExit(not check(device, given.power or (22 if device.type == "cpu" else 24)))
