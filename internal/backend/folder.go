package backend

import (
	"context"
	"io"
)

// Folder is what a module's address names in a bucket: one object, or the objects below it.
// The backends of the clouds provide it, because they know the credentials.
type Folder interface {
	// Open reads the object with a name that Walk gave, or with "" the one that the address names.
	// Its size is -1 if it is not known.
	Open(ctx context.Context, name string) (content io.ReadCloser, size int64, err error)
	// Walk visits the names of the objects below the address, relative to it, until visit fails.
	Walk(ctx context.Context, visit func(name string) error) error
}
