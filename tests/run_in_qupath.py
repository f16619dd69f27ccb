"""Run the Groovy on standard input for each image of a project, as "Run for project" does."""

import os
import sys


def main(project_file, save):
    import jpype
    from paquo import java

    scripting = jpype.JClass("qupath.lib.scripting.QP")
    script = "import static qupath.lib.gui.scripting.QPEx.*\n" + sys.stdin.buffer.read().decode()
    project = java.ProjectIO.loadProject(java.File(project_file), java.BufferedImage)
    for entry in project.getImageList():
        data = entry.readImageData()
        scripting.setBatchProjectAndImage(project, data)
        jpype.JClass("groovy.lang.GroovyShell")().evaluate(script)
        if save == "True":
            entry.saveImageData(data)
    java.System.out.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
