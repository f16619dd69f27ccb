// Vouches for every cell in the selected annotations, so that qpcells never changes them again.
// To take it back, delete the annotation's measurement "qpcells: Reviewed".
def qpcells = new QpCells(this)
def selected = getSelectedObjects().findAll { (it.isAnnotation() || it.isTMACore()) && it.getROI().isArea() }
if (selected.isEmpty()) {
    println "Nothing was marked. Select the annotations that you have checked, then run this again."
    return
}
for (annotation in selected) {
    annotation.getMeasurementList().put("qpcells: Reviewed", 1d)
    annotation.getMeasurementList().close()
    annotation.setLocked(true)
}
fireHierarchyUpdate()
qpcells.save()
println "Marked ${selected.size()} region(s) as reviewed, and saved the image."
