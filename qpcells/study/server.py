"""The readers' page. A browser learns only positions in its own reader's order, and pixels."""

import flask

from qpcells.core.errors import QpcellsError
from qpcells.evaluation.counting import BINS
from qpcells.study.store import Study, picture_path

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",  # the address is the password
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


def make_app(study: Study) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 1000

    def reader_of(token: str) -> str:
        return study.reader_of(token) or flask.abort(404)

    def region_at(token: str, position: int) -> int:
        turns = study.turns(reader_of(token))
        return turns[position][0] if position < len(turns) else flask.abort(404)

    @app.get("/read/<token>/")
    def page(token: str) -> str:
        return flask.render_template(
            "reader.html", reader=reader_of(token), question=study.question, bins=BINS
        )

    @app.get("/read/<token>/answers")
    def answers(token: str) -> flask.Response:
        return flask.jsonify([chosen for _, chosen in study.turns(reader_of(token))])

    @app.get("/read/<token>/pictures/<int:position>")
    def picture(token: str, position: int) -> flask.Response:
        # Sending a file would add its name and time, which tell regions apart between readers.
        return flask.Response(
            picture_path(study.folder, region_at(token, position)).read_bytes(),
            mimetype="image/jpeg",
        )

    @app.put("/read/<token>/answers/<int:position>/<int:chosen>")
    def answer(token: str, position: int, chosen: int) -> tuple[str, int]:
        region_at(token, position)
        if chosen >= len(BINS):
            flask.abort(400)
        study.answer(reader_of(token), position, chosen)
        return "", 204

    @app.errorhandler(QpcellsError)
    @app.errorhandler(OSError)
    def failed(error: Exception) -> tuple[str, int]:
        app.logger.error("%s", error)
        return "The study's files cannot be used. Tell its organiser.", 503

    @app.after_request
    def guarded(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    return app
