"""Programs for NVIDIA's Python environment. They import nothing of Shardwright."""
