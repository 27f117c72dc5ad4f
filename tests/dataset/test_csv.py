"""CSV box tables, as written by programs and spreadsheets."""

import pytest

from tests.dataset.steps import get_prepare_error, prepare_in_process
from tests.formats import BOXES, make_csv_files, make_dataset_files, make_jpeg

IMAGES = {"images/a.jpg": make_jpeg(0), "images/b.jpg": make_jpeg(1, (1600, 1200))}
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
SEMICOLONS = HEADER.replace(",", ";")


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.jpg,cat,12,8,60,40",
        "sep=;\r\n" + SEMICOLONS + "a.jpg;cat;12,0;8;60,00;40\r\n;;;;;\r\n",
        ("Our boxes\t\t\n\n" + HEADER + "a.jpg,cat,12,8,60,40\n").replace(",", "\t").encode("utf-16"),
        '\ufeff"File Name", "Label", "X min (px)", "Y_MIN", "x-max", "yMax",,\n'
        '"a.jpg", " cat ", 12 , 8, 6e1, 40,,\nTotal,1\n',
        ",ymax,xmax,ymin,xmin,note,name,path\n" + '0,40,60,8,12,"two\nlines, quoted",cat,C:\\set\\images\\a.jpg\n',
        HEADER + HEADER + "a,cat,12,8,60,40\n# checked\n",
        "image,label,xmin,ymin,width,height\na.jpg,cat,12,8,48,32",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,24,16,96,64,a.jpg,192,128",
        "image,class,x_center,y_center,w,h\na.jpg,cat,0.375,0.375,0.5,0.5",
        "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,cat,1,0.125,0.625,0.125,0.625",
        "file,class,x0,y0,x1,y1,angle\na.jpg,cat,12,8,60,40,0",
        "file,class,x1,y1,x2,y2,width,height\na.jpg,cat,12,8,60,40,48,32",
    ],
    ids=range(12),
)
def test_columns_are_found_by_name(tmp_path, text):
    result = prepare_in_process(tmp_path, IMAGES | {"boxes.csv": text})
    assert result.boxes("a") == BOXES[:1] and result.audit["boxes"]["read"] == 1


@pytest.mark.parametrize(
    "text",
    [
        HEADER + 'b.jpg,cat,12.5,8,"1,200","1,100.0"',
        SEMICOLONS + "b.jpg;cat;12,5;8;1.200;1.100,0",
        SEMICOLONS + "b.jpg;cat;12,5;8;1\u00a0200;1'100",
    ],
)
def test_thousands_separators(tmp_path, text):
    assert prepare_in_process(tmp_path, IMAGES | {"boxes.csv": text}).boxes("b") == [("cat", 12.5, 8, 1200, 1100)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SEMICOLONS + "b.jpg;cat;12;8;1.200;40", "1.200 in line 2 may have a decimal mark"),
        (HEADER + "a.jpg,cat,12,8,60,40\n,dog,1,1,9,9", "line 3 has a box but no file name"),
        (HEADER + "a.jpg,cat,12,5,8,60,40", "line 2 has more cells"),
        (HEADER + "a.jpg,cat,12-Aug,8,60,40", "'12-Aug' where a number belongs"),
        (HEADER + 'a.jpg,"cat,12,8,60,40\na.jpg,dog,1,1,9,9\n', "quotation mark"),
        (HEADER + "a.jpg,cat,1,1,9,9\nfilename,class,xmin,xmax,ymin,ymax\n", "another header"),
        ("filename,class,x,y,w,h\na.jpg,cat,12,8,48,32", "a corner or the centre"),
        ("filename,species,xmin,ymin,xmax,ymax\na.jpg,cat,12,8,60,40", "no column is named class"),
        ("filename,class,xmin,ymin,xmax\na.jpg,cat,12,8,60", "no column is named ymax"),
        ("filename,class,xmin,ymin,xmax,ymax,xmin\n", "two columns are named xmin"),
        (HEADER.replace("\n", ",angle\n") + "a.jpg,cat,12,8,60,40,30", "rotated"),
    ],
)
def test_an_ambiguous_table_is_reported(tmp_path, text, cause):
    message = get_prepare_error(tmp_path, IMAGES | {"boxes.csv": text})
    assert cause in message and "boxes.csv" in message


def test_rows_that_spell_one_file_in_several_ways_are_one_image(tmp_path):
    text = HEADER + "my cat.jpg,cat,12,8,60,40\nMy\u00a0Cat,dog,48,32,72,56\nTotal,,60,40,132,96\n"
    result = prepare_in_process(tmp_path, {"images/my cat.jpg": make_jpeg(0), "boxes.csv": text})
    assert result.boxes("my cat") == BOXES and result.audit["boxes"]["read"] == 2


def test_splits_are_read_from_file_names_or_a_column(tmp_path):
    labels = {f"p{index}": BOXES for index in range(10)}
    files = make_dataset_files("csv") | {
        "train_labels.csv": make_csv_files(dict(list(labels.items())[:8]))["boxes.csv"]
    }
    files |= {
        "val_labels.csv": make_csv_files({"p8": BOXES, "p9": BOXES})["boxes.csv"],
        "log.csv": "epoch,loss\n1,0.5\n",
    }
    assert prepare_in_process(tmp_path / "a", files).named("val") == {"p8", "p9"}
    text = "split," + HEADER + "".join(f"{'VALIDATION' if n == 3 else 'train'},p{n},cat,1,1,9,9\n" for n in range(10))
    assert prepare_in_process(tmp_path / "b", make_dataset_files("csv") | {"boxes.csv": text}).named("val") == {"p3"}


def test_a_table_never_overrides_other_annotations_and_predictions_are_ignored(tmp_path):
    rows = [f"p{index}.jpg,bird,1,1,9,9" for index in range(11)]
    files = make_dataset_files() | {"images/p10.jpg": make_jpeg(10)}
    result = prepare_in_process(tmp_path / "a", files | {"boxes.csv": HEADER + "\n".join(rows)})
    assert result.boxes("p0") == BOXES and result.boxes("p10") == [("bird", 1, 1, 9, 9)]
    predictions_csv = "score," + HEADER + "".join(f"0.9,{row}\n" for row in rows)
    assert prepare_in_process(tmp_path / "b", files | {"boxes.csv": predictions_csv}).classes == ["cat", "dog"]
