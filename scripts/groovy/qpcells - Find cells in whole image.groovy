// Finds the tissue, and the cells in it and in any annotations.
new QpCells(getProject(), getProjectEntry(), getCurrentImageData(), this).infer(["--whole-image"])
