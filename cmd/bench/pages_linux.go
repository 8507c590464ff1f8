package main

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// recache drops a file from the page cache and reads it in again, in single pages or in large folios.
//
// Since Linux 6.18 a fault maps the whole folio, of up to 2 MB, so a program's set size depends on how
// its executable last got into the cache. For the aws provider that is a difference of over 100 MB.
func recache(path string, large bool) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	reading := unix.FADV_RANDOM
	if large {
		reading = unix.FADV_SEQUENTIAL
	}
	// Pages that are still to be written cannot be dropped.
	if err := errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), unix.Fadvise(int(f.Fd()), 0, 0, reading)); err != nil {
		return err
	}
	for buffer := make([]byte, 1<<20); err == nil; {
		_, err = f.Read(buffer)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
