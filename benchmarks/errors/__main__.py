"""The lossy kernels' errors, on hard inputs and on pretrained models' activations."""

from pathlib import Path

from benchmarks.shared import command

parser = command.parser_for(__doc__, ("budget", "outputs", "gradients", "layers", "sparse"))
parser.add_argument("--activations", type=Path, help="a saved `hard_inputs.pretrained()`")
parser.add_argument("--photographs", nargs="+", help="of scikit-image, for sparse")
parser.add_argument("--layers", type=int, nargs="+", default=range(12), help="for sparse")
parser.add_argument("--density", type=float, help="instead of the budgets 0.05 and 0.1")
command.print_tables("errors", parser.parse_args())
