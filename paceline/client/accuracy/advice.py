"""What errors advise on the command line. A server's jobs look for these words, in stored errors too."""

GIVE_DATA = "To use a copy that you have, give it with --data."
RUN_AGAIN = "The answers so far are saved; the same command resumes."
START_AFRESH = "Choose another --output, or add --restart to discard it."
