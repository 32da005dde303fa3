"""Maps a loop nest onto a target. Non-loop axes become vector lanes in `cpu`, and threads in `gpu`."""
