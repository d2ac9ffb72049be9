"""Claims about sample complexity: their formulas, the catalog, and their verification by simulation."""
