"""The time and memory of single calls, beside their peers'."""

from benchmarks.shared import command

TABLES = (
    "dense",
    "budget",
    "padded",
    "masks",
    "training",
    "checkpoints",
    "sparse",
    "clips",
    "instructions",
)
parser = command.parser_for(__doc__, TABLES)
parser.add_argument("--shapes", nargs="+", help="as `attnsel bench` names them")
parser.add_argument("--only", nargs="+", metavar="KERNEL", help="for dense")
parser.add_argument("--sustained", action="store_true", help="1,100 calls a turn, not 30 ms")
command.print_tables("kernels", parser.parse_args())
