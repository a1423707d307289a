"""What lossy attention does to a small diffusion transformer that is trained from scratch."""

from benchmarks.shared import command

parser = command.parser_for(__doc__, ("drift", "sparse"))
parser.add_argument("--steps", type=int, default=3000, help="of training")
command.print_tables("quality", parser.parse_args())
