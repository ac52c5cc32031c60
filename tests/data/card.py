"""The test card that every file in clips/ shows, and a check of decoded frames against it.

Upright, the card is 4:3: red, green and blue quadrants, a grey one whose level tells the time,
and a white square in the middle. So one frame reveals orientation, colour, aspect and timestamp.

    python card.py clips    # write the clips again (needs ffmpeg 5, numpy and Pillow)
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, HEIGHT, SECONDS = 160, 120, 3
RED, GREEN, BLUE = (200, 40, 40), (40, 180, 60), (40, 60, 200)
GREY_AT_START, GREY_PER_SECOND = 20, 60


def card(seconds: float) -> np.ndarray:
    frame = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    y, x = HEIGHT // 2, WIDTH // 2
    frame[:y, :x], frame[:y, x:], frame[y:, :x] = RED, GREEN, BLUE
    frame[y:, x:] = round(GREY_AT_START + GREY_PER_SECOND * seconds)
    frame[y - 20 : y + 20, x - 20 : x + 20] = 255
    return frame


def faults(frames: np.ndarray, fps: float, start: float = 0.0) -> list[str]:
    """What is wrong with uint8 `frames` (T, H, W, 3), sampled at `fps` from `start` seconds on."""
    _, height, width, _ = frames.shape

    def patch(row: float, column: float) -> np.ndarray:
        y, x = int(height * row), int(width * column)
        return frames[:, y - 2 : y + 2, x - 2 : x + 2].mean(axis=(1, 2))

    corners = np.stack([patch(0.15, 0.15)[0], patch(0.15, 0.85)[0], patch(0.85, 0.15)[0]])
    colour_error = np.abs(corners - np.array([RED, GREEN, BLUE])).max()
    if colour_error > 60:
        return ["not upright"]
    found = [f"colour off by {colour_error:.0f} levels"] if colour_error > 6 else []
    white = frames[0].min(axis=-1) > 200
    aspect = white.sum(axis=1).max() / max(white.sum(axis=0).max(), 1)
    if abs(aspect - 1) > 0.1:
        found.append(f"stretched: the square's aspect is {aspect:.2f}")
    shown = (patch(0.85, 0.85).mean(axis=-1) - GREY_AT_START) / GREY_PER_SECOND
    time_error = np.abs(shown - start - np.arange(len(frames)) / fps).max()
    if time_error > 0.13:
        found.append(f"time off by {time_error:.2f} s")
    return found


def encode(
    target: Path, options: str, fps: float = 24, filters: str = "", matrix: str = "bt709", frames: int = 0
) -> None:
    """Encode the card with ffmpeg; an empty `matrix` leaves colour conversion to `filters`."""
    raw = np.stack([card(i / fps) for i in range(frames or round(SECONDS * fps))]).tobytes()
    convert = f"scale=out_color_matrix={matrix}:flags=accurate_rnd" if matrix else ""
    chain = ",".join(part for part in (filters, convert) if part) or "null"
    source = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {fps} -i -".split()
    tags = ["-colorspace", matrix] if matrix else []
    command = ["ffmpeg", "-v", "error", "-y", *source, "-vf", chain, *tags, *options.split(), target]
    subprocess.run(command, input=raw, check=True)


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


H264 = "-c:v libx264 -pix_fmt yuv420p -crf 14"
HEVC_10BIT = "-c:v libx265 -pix_fmt yuv420p10le -crf 14 -x265-params log-level=none"
DROP_FRAMES_AFTER_1S = r"select=lt(t\,1)+not(mod(n\,5))"


def write_videos(out: Path, scratch: Path) -> None:
    encode(out / "bt709.mp4", H264)
    encode(out / "bt601.mp4", H264, matrix="smpte170m")
    encode(out / "full_range.mp4", "-c:v libx264 -pix_fmt yuvj420p -crf 14")
    encode(out / "fps60.mp4", H264, fps=60)
    encode(out / "variable_rate.mp4", f"{H264} -vsync vfr", fps=60, filters=DROP_FRAMES_AFTER_1S)
    encode(out / "anamorphic.mp4", f"{H264} -aspect 4:3", filters="scale=100:120")
    encode(out / "odd_size.mp4", "-c:v libx264 -pix_fmt yuv444p -crf 14", filters="scale=161:121,setsar=1")
    encode(out / "hevc_10bit.mp4", HEVC_10BIT)
    encode(out / "av1.mp4", "-c:v libaom-av1 -cpu-used 8 -pix_fmt yuv420p -crf 14")
    encode(out / "vp9.webm", "-c:v libvpx-vp9 -pix_fmt yuv420p -crf 14 -b:v 0")
    prores = "-c:v prores_ks -profile:v 0 -pix_fmt yuv422p10le -bsf:v prores_metadata=colorspace=bt709"
    encode(out / "prores.MOV", prores, fps=8)
    encode(out / "late_start.ts", f"{H264} -output_ts_offset 10")
    palette = "split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"
    encode(out / "animated.gif", "", fps=10, filters=palette, matrix="")
    for degrees, stored in ((90, "transpose=clock"), (180, "hflip,vflip")):
        encode(scratch / "turned.mp4", H264, filters=stored)
        ffmpeg("-i", scratch / "turned.mp4", "-c", "copy", "-metadata:s:v", f"rotate={degrees}",
               out / f"phone_rotated_{degrees}.mp4")  # fmt: skip
    encode(out / "exactly_49_frames.mp4", H264, fps=16, frames=49)
    encode(scratch / "lead_in.mp4", f"{H264} -g 999 -sc_threshold 0", filters="tpad=start_duration=1")
    ffmpeg("-ss", "1", "-i", scratch / "lead_in.mp4", "-c", "copy", out / "trimmed_by_copy.mp4")
    ffmpeg("-f", "lavfi", "-i", "sine=d=5", "-i", out / "bt709.mp4", "-map", "0", "-map", "1",
           "-c:v", "copy", "-c:a", "aac", "-b:a", "8k", out / "longer_audio_first.mkv")  # fmt: skip


def set_matrix(path: Path, a: int, b: int, c: int, d: int) -> None:
    """Rewrite an MP4's display matrix, which ffmpeg 5 can turn but not mirror."""
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(content)


def write_combinations(out: Path, scratch: Path) -> None:
    turned_and_squeezed = f"{DROP_FRAMES_AFTER_1S},scale=100:120,transpose=cclock"
    encode(out / "turned_anamorphic_variable.mp4", f"{H264} -vsync vfr -aspect 3:4", 60, turned_and_squeezed)
    set_matrix(out / "turned_anamorphic_variable.mp4", 0, 1, -1, 0)
    for name, stored, matrix in (
        ("mirrored", "hflip", (-1, 0, 0, 1)),
        ("mirrored_and_turned", "transpose=cclock_flip", (0, 1, 1, 0)),
    ):
        encode(out / f"{name}.mp4", H264, filters=stored)
        set_matrix(out / f"{name}.mp4", *matrix)
    encode(out / "untagged_sd.mp4", H264, matrix="")
    encode(out / "untagged_hd.mp4", H264, 8, "scale=1280:960:out_color_matrix=bt709:flags=neighbor", "")
    encode(out / "b_frames.avi", f"{H264} -bf 3 -b_strategy 0")
    encode(out / "mpeg4_b_frames.avi", "-c:v mpeg4 -q:v 2 -bf 2", matrix="")
    encode(out / "variable_rate.avi", "-c:v mpeg4 -q:v 2 -vsync vfr", 60, DROP_FRAMES_AFTER_1S, "")
    encode(out / "program_stream.mpg", "-c:v mpeg2video -q:v 2 -bf 2", fps=25)
    encode(out / "windows.wmv", "-c:v wmv2 -q:v 2", matrix="")
    encode(out / "ntsc.mkv", H264, fps=30000 / 1001)
    encode(out / "fragmented.mp4", f"{H264} -g 12 -movflags frag_keyframe+empty_moov")
    vp9 = "-c:v libvpx-vp9 -pix_fmt yuv420p -crf 14 -b:v 0 -color_range pc"
    full_range = "scale=out_color_matrix=bt709:out_range=pc,setparams=colorspace=bt709"
    encode(out / "full_range.webm", vp9, filters=full_range, matrix="")
    for name, transfer in (("hlg", "arib-std-b67"), ("pq", "smpte2084")):
        hdr = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl=203:agamma=0"
        encode(out / f"hdr_{name}.mp4", HEVC_10BIT, filters=f"format=gbrpf32le,{hdr}", matrix="")
    encode(scratch / "whole.ts", f"{H264} -g 24 -sc_threshold 0", filters="tpad=start_duration=1")
    drop_first_frames = ("-ss", "0.3", "-c", "copy", "-copyinkf")
    ffmpeg("-i", scratch / "whole.ts", *drop_first_frames, out / "cut_between_keyframes.ts")
    first, *others = (Image.fromarray(card(i / 10)) for i in range(10 * SECONDS))
    first.save(out / "animated.webp", save_all=True, append_images=others, duration=100, lossless=True)


def write_damaged(out: Path, scratch: Path) -> None:
    for suffix in ("mkv", "avi", "mp4", "ts"):
        encode(scratch / f"whole.{suffix}", f"{H264} -g 2")
    for suffix in ("mkv", "avi"):
        whole = (scratch / f"whole.{suffix}").read_bytes()
        (out / f"cut_short.{suffix}").write_bytes(whole[: len(whole) // 2])
    content = bytearray((scratch / "whole.mp4").read_bytes())
    content[len(content) // 4 : len(content) // 4 + 120] = bytes(120)
    (out / "damaged.mp4").write_bytes(content)
    (out / "joined.ts").write_bytes(2 * (scratch / "whole.ts").read_bytes())


def write_images(out: Path) -> None:
    still = Image.fromarray(card(0))
    exif = Image.Exif()
    exif[0x0112] = 6
    still.transpose(Image.Transpose.ROTATE_90).save(out / "exif_rotated.jpg", quality=95, exif=exif)
    still.convert("CMYK").save(out / "cmyk.jpg", quality=95)
    still.convert("RGBA").save(out / "alpha.png")
    still.save(out / "lossless.webp", lossless=True)


def write_broken(out: Path, scratch: Path) -> None:
    encode(scratch / "index_last.mp4", f"{H264} -g 1")
    encode(scratch / "index_first.mp4", f"{H264} -g 1 -movflags +faststart")
    for source, name in (("index_last", "no_index"), ("index_first", "cut_short")):
        whole = (scratch / f"{source}.mp4").read_bytes()
        (out / f"{name}.mp4").write_bytes(whole[: len(whole) // 4])
    (out / "empty.mp4").write_bytes(b"")
    (out / "error_page.mp4").write_text("<!doctype html><title>403 Forbidden</title>\n")
    (out / "lfs_pointer.mp4").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 265988\n"
    )
    ffmpeg("-f", "lavfi", "-i", "sine=d=1", "-b:a", "8k", out / "audio_only.mp4")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for folder in ("good", "broken"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        write_videos(root / "good", Path(temporary))
        write_combinations(root / "good", Path(temporary))
        write_damaged(root / "broken", Path(temporary))
        write_images(root / "good")
        write_broken(root / "broken", Path(temporary))
