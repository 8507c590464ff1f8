package archive_test

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ulikunitz/xz"

	"github.com/terrace-iac/terrace/internal/install/archive"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func link(name, target string) tar.Header {
	return tar.Header{Name: name, Linkname: target, Typeflag: tar.TypeSymlink}
}

// pack makes an archive in which each file holds its own name.
func pack(t *testing.T, format string, entries ...tar.Header) []byte {
	var data bytes.Buffer
	if format == "zip" {
		w := zip.NewWriter(&data)
		for _, e := range entries {
			header, content := &zip.FileHeader{Name: e.Name}, e.Name
			if header.SetMode(e.FileInfo().Mode()); e.Typeflag == tar.TypeSymlink {
				content = e.Linkname
			}
			f, err := w.CreateHeader(header)
			must(t, err)
			_, err = io.WriteString(f, content)
			must(t, err)
		}
		must(t, w.Close())
		return data.Bytes()
	}
	var compressor io.WriteCloser = gzip.NewWriter(&data)
	if format == "txz" {
		var err error
		compressor, err = xz.NewWriter(&data)
		must(t, err)
	}
	w := tar.NewWriter(compressor)
	for _, e := range entries {
		if e.Typeflag == 0 {
			e.Size = int64(len(e.Name))
		}
		must(t, w.WriteHeader(&e))
		_, err := io.WriteString(w, e.Name[:e.Size])
		must(t, err)
	}
	must(t, w.Close(), compressor.Close())
	return data.Bytes()
}

func unpack(t *testing.T, format string, data []byte) (dest string, err error) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "archive"), data, 0o600))
	dest = filepath.Join(dir, "dest")
	err = archive.Unpack(filepath.Join(dir, "archive"), format, dest)
	if beside, _ := os.ReadDir(dir); len(beside) != 2 {
		t.Errorf("wrote outside its folder: %v", beside)
	}
	return dest, err
}

func TestUnpack(t *testing.T) {
	for _, format := range []string{"zip", "tar.gz", "txz"} {
		dest, err := unpack(t, format, pack(t, format, tar.Header{Name: "./a/run", Mode: 0o4777}, link("b/run", "../a/run"), link("dangling", "none")))
		must(t, err)
		data, err := os.ReadFile(filepath.Join(dest, "b", "run"))
		must(t, err)
		info, err := os.Stat(filepath.Join(dest, "a", "run"))
		must(t, err)
		if string(data) != "./a/run" || info.Mode()&(fs.ModeSetuid|0o122) != 0o100 {
			t.Errorf("%s: got %q with mode %v", format, data, info.Mode())
		}
	}
	dest, err := unpack(t, "tgz", pack(t, "tgz", tar.Header{Name: "a"}, tar.Header{Name: "b", Linkname: "a", Typeflag: tar.TypeLink}))
	if data, _ := os.ReadFile(filepath.Join(dest, "b")); err != nil || string(data) != "a" {
		t.Errorf("hard link: got %q, %v", data, err)
	}
}

func TestNothingLeadsOutside(t *testing.T) {
	for name, entries := range map[string][]tar.Header{
		"parent":         {{Name: "a/../../x"}},
		"backslash":      {{Name: `..\x`}},
		"link":           {link("a", "../x")},
		"absolute link":  {link("a", t.TempDir())},
		"chain of links": {link("a", "b/../x"), link("b", ".")},
		"through a link": {link("b", "."), link("a", "b/.."), {Name: "a/x"}},
		"device":         {{Name: "a", Typeflag: tar.TypeFifo}},
	} {
		for _, format := range []string{"zip", "tgz"} {
			if _, err := unpack(t, format, pack(t, format, entries...)); err == nil {
				t.Errorf("%s in %s: no error", name, format)
			}
		}
	}
	if _, err := unpack(t, "tgz", pack(t, "tgz", tar.Header{Name: "a", Linkname: "../archive", Typeflag: tar.TypeLink})); err == nil {
		t.Error("hard link: no error")
	}
}

func TestDamagedAndOversized(t *testing.T) {
	for _, format := range []string{"zip", "tgz", "txz"} {
		data := pack(t, format, tar.Header{Name: "a"})
		if _, err := unpack(t, format, data[:len(data)-4]); err == nil {
			t.Errorf("%s cut short: no error", format)
		}
	}
	var data bytes.Buffer
	must(t, tar.NewWriter(&data).WriteHeader(&tar.Header{Name: "a", Size: int64(archive.MaxBytes) + 1}))
	if _, err := unpack(t, "tar", data.Bytes()); err == nil || !strings.Contains(err.Error(), "limit of 4 GiB") {
		t.Errorf("got %v", err)
	}
}

func TestZipThatListsTooMuchWritesNothing(t *testing.T) {
	var data bytes.Buffer
	w := zip.NewWriter(&data)
	for _, name := range []string{"a", "b"} {
		_, err := w.CreateRaw(&zip.FileHeader{Name: name, Method: zip.Deflate, UncompressedSize64: 3 << 30})
		must(t, err)
	}
	must(t, w.Close())
	dest, err := unpack(t, "zip", data.Bytes())
	if written, _ := os.ReadDir(dest); err == nil || !strings.Contains(err.Error(), "limit of 4 GiB") || len(written) > 0 {
		t.Errorf("got %v, and wrote %v", err, written)
	}
}

func TestTooManyEntries(t *testing.T) {
	var zipped, header bytes.Buffer
	w := zip.NewWriter(&zipped)
	for range archive.MaxEntries + 1 {
		_, err := w.CreateRaw(&zip.FileHeader{Name: "a/"})
		must(t, err)
	}
	must(t, w.Close())
	// Entries that write nothing count too.
	must(t, tar.NewWriter(&header).WriteHeader(&tar.Header{Typeflag: tar.TypeXGlobalHeader}))
	var tarred bytes.Buffer
	compressor := gzip.NewWriter(&tarred)
	_, err := compressor.Write(bytes.Repeat(header.Bytes(), 1000))
	must(t, err, compressor.Close())
	for format, data := range map[string][]byte{"zip": zipped.Bytes(), "tgz": bytes.Repeat(tarred.Bytes(), archive.MaxEntries/1000+1)} {
		if _, err := unpack(t, format, data); err == nil || !strings.Contains(err.Error(), "limit of 200000 entries") {
			t.Errorf("%s: got %v", format, err)
		}
	}
}
