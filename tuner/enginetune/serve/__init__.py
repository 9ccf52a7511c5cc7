"""`enginetune serve`: an engine behind the Open Inference Protocol and OpenAI's routes.

    clients -> fronts: parse, tokenize, admit, encode -> the runner: batch, run the engine

The command's own process is the first front, and supervises the others and the runner. Each of those is a child
process, which it restarts after a crash. All of them count on one `Board` in shared memory.
"""
