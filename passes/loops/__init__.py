"""Roll loops over chunks of the rows into one pass. `pipecompile/capture/loops/` traces them for that."""
