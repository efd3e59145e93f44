"""Displays annotated results in a Tk window."""

import contextlib
import time
from collections.abc import Callable, Iterator

from PIL import Image

from yolo_jax.errors import UserError
from yolo_jax.inference.result import Result
from yolo_jax.reports.result_files import ResultWriter
from yolo_jax.runtime.console import escape_control_characters

MAX_SCREEN_FRACTION = 0.9
POLL_INTERVAL_SECONDS = 0.03
QUIT_KEYS = ("q", "Escape")


@contextlib.contextmanager
def open_window(draw_result: Callable[[Result], Image.Image]) -> Iterator[ResultWriter]:
    """Opens a window.

    Args:
      draw_result: returns a result's annotated image.

    Yields:
      A function that displays one result. For a still image it blocks until a key is pressed. It raises
      `KeyboardInterrupt` on Q or Escape, and when the window is closed.

    Raises:
      UserError: if tkinter or a display is unavailable.
    """
    try:
        import tkinter

        from PIL import ImageTk
    except ImportError as error:
        raise UserError("--show requires Python's tkinter. On Debian and Ubuntu: apt install python3-tk") from error
    try:
        root = tkinter.Tk()
    except tkinter.TclError as error:
        raise UserError(f"--show requires a display ({error}). Use --output instead.") from error
    image_widget = tkinter.Label(root)
    image_widget.pack()
    pressed_key = tkinter.StringVar(root)
    root.bind("<Key>", lambda event: pressed_key.set(event.keysym))
    root.protocol("WM_DELETE_WINDOW", lambda: pressed_key.set(QUIT_KEYS[0]))
    max_width = MAX_SCREEN_FRACTION * root.winfo_screenwidth()
    max_height = MAX_SCREEN_FRACTION * root.winfo_screenheight()
    photo_image = None  # Tk displays an image only while Python holds a reference to it.

    def show_result(result: Result) -> None:
        nonlocal photo_image
        image = draw_result(result)
        display_width = image.width * float(result.pixel_aspect)
        scale = min(1, max_width / display_width, max_height / image.height)
        image = image.resize((max(1, round(scale * display_width)), max(1, round(scale * image.height))))
        photo_image = ImageTk.PhotoImage(image)
        image_widget.configure(image=photo_image)
        root.title(escape_control_characters(str(result.path)))
        pressed_key.set("")
        root.update()
        while result.frame is None and not pressed_key.get():  # Polled, since Tk's own wait blocks Ctrl-C.
            time.sleep(POLL_INTERVAL_SECONDS)
            root.update()
        if pressed_key.get() in QUIT_KEYS:
            raise KeyboardInterrupt

    try:
        yield show_result
    finally:
        root.destroy()
