"""The C++ that runs a repeating step, and how it is built."""
