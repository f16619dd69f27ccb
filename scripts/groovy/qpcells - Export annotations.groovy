// Writes this image's annotations to the project's "annotations" folder, as GeoJSON that `qpcells import` reads.
def qpcells = new QpCells(this)
def entry = getProjectEntry()
def name = entry.getImageName()
if (getProject().getImageList().count { it.getImageName().equalsIgnoreCase(name) } > 1)
    name += " (ID ${entry.getID()})"
def file = qpcells.folder.resolve("annotations").resolve(name.replaceAll('[<>:"/\\\\|?*\\p{Cntrl}]', "_") + ".geojson")
java.nio.file.Files.createDirectories(file.getParent())

// QuPath 0.7 overflows its stack on an annotation made of several lines.
def (several, exported) = getAnnotationObjects().split { it.getROI().getGeometry().getGeometryType() == "MultiLineString" }
exportObjectsToGeoJson(exported, file.toString(), "FEATURE_COLLECTION")
println "Wrote ${exported.size()} annotation(s) to ${file}."
if (several)
    println "Left out ${several.size()} annotation(s) made of several lines."
