package limit

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"
)

func TestReadAll(t *testing.T) {
	const most Size = 20 << 20
	endless := func() io.Reader { return rand.NewChaCha8([32]byte{}) }
	for _, size := range []int64{0, 16 << 20, int64(most)} {
		want, _ := io.ReadAll(io.LimitReader(endless(), size))
		if got, err := most.ReadAll(bytes.NewReader(want)); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%d bytes: got %d, %v", size, len(got), err)
		}
	}
	if _, err := most.ReadAll(endless()); err == nil || !strings.Contains(err.Error(), "limit of 20 MiB") {
		t.Errorf("an endless stream: %v", err)
	}
	if _, err := most.ReadAll(iotest.ErrReader(io.ErrUnexpectedEOF)); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a stream that was cut off: %v", err)
	}
}

func TestHasHugeExponent(t *testing.T) {
	for text, want := range map[string]bool{
		"1e9999": false, "1e10000": true, "1.E-0010000": true, "1e+00009999": false, "0x1p99999": true, "e99999": false, "1e 99999": false,
		strings.Repeat("9", Digits): false, "0." + strings.Repeat("0", Digits+1): true,
	} {
		if HasHugeExponent(text) != want {
			t.Errorf("%.20s: want %v", text, want)
		}
	}
}
