"""What users look at: the report, the source files, the ONNX stages, and inputs guessed for those."""
