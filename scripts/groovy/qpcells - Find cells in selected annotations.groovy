// Finds the cells in the selected annotations or TMA cores.
// With nothing selected, as in "Run for project", it takes all that the image has.
def qpcells = new QpCells(this)
def selected = getSelectedObjects().findAll { it.isAnnotation() || it.isTMACore() }
qpcells.infer(selected.collectMany { ["--annotation", it.getID().toString()] })
