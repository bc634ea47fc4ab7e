"""Start the ranks, as workers or under torchrun, send them commands, and notice when one fails.

cluster.py                  what the driver sees: `Cluster.call` runs a command on every rank
workers.py, worker.py       under plain `python`: the parent's side, and the program of each worker
torchrun.py                 under torchrun: each process is a rank, and all agree on each call
rendezvous.py, watchdog.py  its sockets to the other processes, and the thread that spreads the first error
reads.py, departure.py      its thread that serves one-sided reads, and how long that goes on after the script's end
stalls.py                   under both: which rank keeps the others waiting
interrupts.py               under both: hold Ctrl-C back, so that the ranks survive it
link.py, wire.py            messages over a socket, and their serialization
"""
