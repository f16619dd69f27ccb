// Finds the tissue, and the cells in it and in any annotations.
new QpCells(this).infer(["--whole-image"])
