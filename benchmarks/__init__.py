"""Comparisons with open_clip and other peers. Run them with: python -m benchmarks"""
