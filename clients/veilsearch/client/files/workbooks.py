"""Reads the rows of one sheet of a workbook, as text. The library is imported on first use."""

import io
from collections.abc import Iterator, Sequence
from datetime import date, time

from veilsearch.client.files.source import Row, Source
from veilsearch.client.inputs.json_values import iso_text
from veilsearch.client.support.wording import listed

WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
# The stream that holds a locked workbook. Calamine looks for it only in a file that it opens by path.
_LOCKED = "EncryptedPackage".encode("utf-16-le")


def read_sheet(source: Source) -> tuple[str, Iterator[Row]]:
    """The name and rows of the sheet that the user chose, or else of the one visible sheet of data.

    A sheet of a single column counts as notes, unless there is no wider one.
    """
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

    def text(value: object) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0")
        if isinstance(value, CellError):
            return value.value
        return iso_text(value) if isinstance(value, date | time) else str(value)

    content = source.content()
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        known = {sheet.name: sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet}
        if source.sheet is None:
            names = [name for name, sheet in known.items() if sheet.visible == SheetVisibleEnum.Visible]
        elif not (names := [name for name in known if name.casefold() == source.sheet.casefold()]):
            raise source.error(f"there is no sheet {source.sheet!r}. The sheets are {listed(list(known))}")
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except CalamineError as error:
        if _LOCKED in content:
            raise source.error("the workbook has a password. Save a copy without one") from None
        raise source.error(f"this is not a readable workbook ({error})") from None
    sheets = [sheet for sheet in sheets if sheet.width > 1] or [sheet for sheet in sheets if sheet.width]
    if not sheets:
        raise source.error("the sheet is empty")
    if len(sheets) > 1:
        raise source.error(
            f"the sheets {listed([sheet.name for sheet in sheets])} all hold data. Choose one with "
            "--sheet-name, or save it by itself"
        )
    rows: Sequence[Sequence[object]] = sheets[0].to_python(skip_empty_area=False, preserve_errors=True)
    return sheets[0].name, ((number, list(map(text, values))) for number, values in enumerate(rows, 1))
