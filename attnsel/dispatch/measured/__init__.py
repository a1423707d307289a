"""`auto` and `fast`: checking and timing the candidates, and remembering the winner."""
