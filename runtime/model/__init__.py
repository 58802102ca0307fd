"""One pipeline stage of a decoder, on one tensor-parallel rank."""
