// Shows what qpcells wrote while this image was open. Unlike File > Reload data, it keeps unsaved edits.
new QpCells(this).reload()
