"""Whole steps of full-width models with random weights, with attnsel and without."""

from pathlib import Path

from benchmarks.shared import command

TABLES = ("sampling", "comfyui", "lora", "musubi", "captions", "losses", "own-code", "first-call")
parser = command.parser_for(__doc__, TABLES)
parser.add_argument("--models", nargs="+", help="for sampling, comfyui and lora")
parser.add_argument(
    "--backends", nargs="+", help="sparse has a density of 0.2; auto:off keeps no output"
)
parser.add_argument("--compile", metavar="MODE", help="torch.compile's, for sampling")
parser.add_argument("--checkpoints", action="store_true", help="for lora")
parser.add_argument("--comfyui", type=Path, help="a checkout of ComfyUI, for comfyui")
parser.add_argument("--musubi", type=Path, help="the src folder of musubi-tuner, for musubi")
parser.add_argument("--wan", type=Path, help="a checkout of Wan2.2, for own-code")
command.print_tables("steps", parser.parse_args())
