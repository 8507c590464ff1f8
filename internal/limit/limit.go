// Package limit refuses input that would exhaust memory, the stack or the user's patience, before it can.
// docs/limits.md lists these limits, and those that stand beside the code that they guard.
package limit

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
)

// Size is the most bytes that something may have.
type Size int64

// Input past these limits is refused.
const (
	// Source is the size of a configuration, variables or lock file.
	Source Size = 64 << 20
	// Result is the size of what a function reads or unpacks.
	Result Size = 256 << 20
	// State is the size of a state.
	State Size = 1 << 30
	// Nesting is how deep blocks, brackets, templates and chained operators may go.
	Nesting = 1000
)

// Check refuses a size past the limit.
func (s Size) Check(size int64) error {
	if size > int64(s) {
		return fmt.Errorf("it is larger than the limit of %d MiB", s>>20)
	}
	return nil
}

// ReadAll is io.ReadAll within the limit. A file that is too large is refused unread.
func (s Size) ReadAll(r io.Reader) ([]byte, error) {
	// One buffer that doubles would take three times the limit to refuse an endless stream.
	const partSize = 16 << 20
	part, room := new(bytes.Buffer), int64(partSize)
	if file, ok := r.(*os.File); ok {
		if info, err := file.Stat(); err == nil {
			if err := s.Check(info.Size()); err != nil {
				return nil, err
			}
			part.Grow(int(info.Size()) + bytes.MinRead)
			room += info.Size()
		}
	}
	var parts [][]byte
	for size := int64(0); ; part, room = bytes.NewBuffer(make([]byte, 0, partSize+bytes.MinRead)), partSize {
		n, err := part.ReadFrom(io.LimitReader(r, room))
		size += n
		switch err = cmp.Or(err, s.Check(size)); {
		case err != nil:
			return nil, err
		case n < room && parts == nil:
			return part.Bytes(), nil
		case n < room:
			return slices.Concat(append(parts, part.Bytes())...), nil
		}
		parts = append(parts, part.Bytes())
	}
}

// ReadFile is os.ReadFile within the limit. It also reads pipes, which is how a shell passes <(command).
func (s Size) ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return s.ReadAll(file)
}
