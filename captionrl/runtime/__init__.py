"""What the process needs beside the models: files, ranks, signals, memory, fast products and plug-ins."""
