// `qpcells scripts` appends this class to each script, since QuPath's scripts cannot import one another.

class QpCells {
    static final double SAME_NUCLEUS_UM = 3

    final project = qupath.lib.scripting.QP.getProject()
    final entry = getProjectEntry()
    final imageData = getCurrentImageData()
    final Script script  // its output goes to QuPath's console
    final java.nio.file.Path folder

    QpCells(Script script) {
        if (project == null || entry == null || imageData == null)
            throw new IllegalStateException("qpcells works on an image of a project. Open one, then run this again.")
        this.script = script
        this.folder = project.getPath().toAbsolutePath().getParent()
    }

    /** Saves the image, runs qpcells on it, and shows the result. Editing may go on meanwhile. */
    void infer(List options) {
        def settings = readJson(folder.resolve("scripts/qpcells-settings.json"))
        def python = ([System.getenv("QPCELLS_PYTHON")] + (settings.pythons ?: [])).find { it && new File(it).isFile() }
        if (python == null)
            throw new IllegalStateException("qpcells was not found on this computer. Install it, then run: qpcells scripts \"${folder}\"")
        save()
        def saved = states(hierarchy())
        // A second Java for paquo would only double the memory.
        def status = run([python, "-P", "-X", "utf8", "-m", "qpcells", "infer", project.getPath().toAbsolutePath(),
                          "--image-id", entry.getID(), "--backend", "builtin"] + options + (settings.options ?: []))
        if (merge(saved, entry.readHierarchy()))
            entry.saveImageData(imageData)
        if (status != 0)
            throw new IllegalStateException("qpcells could not analyse ${entry.getImageName()}. The lines above say why.")
    }

    /** Saves the image without overwriting what qpcells wrote since it was opened. */
    void save() {
        takeResults()
        entry.saveImageData(imageData)
        project.syncChanges()  // a pixel size that was just typed in lives in the project file
    }

    void reload() {
        script.println(takeResults() ? "Loaded the results of qpcells." : "There are no new results.")
    }

    private boolean takeResults() {
        if (!entry.hasImageData() || !folder.resolve("qpcells").toFile().isDirectory())
            return false
        def onDisk = entry.readHierarchy()
        if (!imageData.isChanged())
            return merge(states(hierarchy()), onDisk)
        // The unsaved edits were made to one of the versions that qpcells keeps: the most similar.
        def live = states(hierarchy()).keySet()
        def best = states(onDisk)
        def distance = { Map version -> live.size() + version.size() - 2 * version.keySet().count { live.contains(it) } }
        for (step in stepFolders()) {
            def snapshot = new File(step, "before")
            def version = snapshot.isFile() ? states(qupath.lib.io.PathIO.readHierarchy(snapshot)) : [:]
            if (distance(version) < distance(best))
                best = version
        }
        return merge(best, onDisk)
    }

    private List<File> stepFolders() {
        def changes = folder.resolve("qpcells/changes").toFile().listFiles() ?: []
        return changes.collectMany { (it.listFiles() ?: []) as List }.findAll { it.name.endsWith("-image-" + entry.getID()) }
    }

    private hierarchy() { imageData.getHierarchy() }

    private static List place(object) {
        def roi = object.getROI()
        return [roi.getCentroidX(), roi.getCentroidY(), roi.getZ(), roi.getT(), roi.getArea(), object.getClass()]
    }

    private static List state(object) {
        def reviewed = !object.isDetection() && object.getMeasurementList().containsKey("qpcells: Reviewed")
        return [place(object), object.getPathClass(), object.getName(), object.isLocked(), reviewed]
    }

    /** Every object by ID, parents first. One from a file with no IDs takes that of its twin in the viewer. */
    private Map objects(source) {
        def drawn = hierarchy().getAnnotationObjects() + (hierarchy().getTMAGrid()?.getTMACoreList() ?: [])
        def known = drawn.collect { it.getID() } as Set
        def twins = drawn.collectEntries { [(state(it)): it.getID()] }
        def found = [:]
        for (object in source.getFlattenedObjectList(null)) {
            if (!object.isRootObject())
                found[object.isDetection() || object.getID() in known ? object.getID() : twins[state(object)] ?: object.getID()] = object
        }
        return found
    }

    private Map states(source) {
        def found = [:]
        objects(source).each { id, object -> found[id] = state(object) }
        return found
    }

    /** Applies to the viewer what changed from `base` to `onDisk`. Where a person changed the same cell, they win. */
    private boolean merge(Map base, onDisk) {
        def live = objects(hierarchy())
        def written = objects(onDisk)
        def stale = []
        def settled = new org.locationtech.jts.index.strtree.STRtree()
        base.each { id, was ->
            if (written.containsKey(id))
                return
            if (live[id] != null && state(live[id]) == was)
                stale << live[id]
            else if (qupath.lib.objects.PathDetectionObject.isAssignableFrom(was[0][5]))
                settled.insert(new org.locationtech.jts.geom.Envelope(was[0][0], was[0][0], was[0][1], was[0][1]), was[0])
        }
        def fresh = written.findAll { id, object -> !base.containsKey(id) && !live.containsKey(id) }
        if (stale.isEmpty() && fresh.isEmpty())
            return false

        hierarchy().removeObjects(stale, true)
        def inViewer = new IdentityHashMap()
        written.each { id, object -> inViewer[object] = fresh.containsKey(id) ? object : live[id] }
        def families = fresh.values().findAll { !(it.isDetection() && isSettled(it, settled)) }.groupBy { it.getParent() }
        fresh.values().each { it.clearChildObjects() }
        families.each { parent, children -> (inViewer[parent] ?: hierarchy().getRootObject()).addChildObjects(children) }
        hierarchy().fireHierarchyChangedEvent(this)
        offerClasses(fresh.values().collect { it.getPathClass() }.findAll() as Set)
        def type = readJson(entry.getEntryPath().resolve("summary.json")).imageType
        if (type && imageData.getImageType() == qupath.lib.images.ImageData.ImageType.UNSET)
            imageData.setImageType(qupath.lib.images.ImageData.ImageType.valueOf(type))
        return true
    }

    private boolean isSettled(cell, settled) {
        if (settled.isEmpty())
            return false
        def calibration = imageData.getServer().getPixelCalibration()
        double reach = SAME_NUCLEUS_UM / (calibration.hasPixelSizeMicrons() ? calibration.getAveragedPixelSizeMicrons() : 0.5)
        def (x, y, z, t) = place(cell)
        return settled.query(new org.locationtech.jts.geom.Envelope(x - reach, x + reach, y - reach, y + reach)).any {
            Math.hypot(it[0] - x, it[1] - y) <= reach && it[2] == z && it[3] == t
        }
    }

    /** QuPath rewrites the class list from memory, so it has to learn the new classes. */
    private void offerClasses(Set classes) {
        def window = getQuPath()
        if (window == null) {
            project.setPathClasses((project.getPathClasses() + classes).unique())
            project.syncChanges()
        } else {
            def listed = window.getAvailablePathClasses()
            Class.forName("javafx.application.Platform").runLater({ listed.addAll(classes - listed) } as Runnable)
        }
    }

    private int run(List command) {
        def process = new ProcessBuilder(command.collect { it.toString() }).redirectErrorStream(true).start()
        try {
            // The script reloads by itself, so the reminder to do so would mislead.
            process.getInputStream().eachLine("UTF-8") { if (!it.contains("Reload data")) script.println(it) }
            return process.waitFor()
        } finally {
            process.destroy()
        }
    }

    private static Map readJson(java.nio.file.Path path) {
        return path.toFile().isFile() ? qupath.lib.io.GsonTools.getInstance().fromJson(path.toFile().getText("UTF-8"), Map) : [:]
    }
}
