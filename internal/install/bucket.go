package install

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/terrace-iac/terrace/internal/backend"
	"github.com/terrace-iac/terrace/internal/backend/gcs"
	"github.com/terrace-iac/terrace/internal/backend/s3"
	"github.com/terrace-iac/terrace/internal/install/archive"
	"github.com/terrace-iac/terrace/internal/install/files"
	"github.com/terrace-iac/terrace/internal/install/source"
)

func (r *Run) openBucket(ctx context.Context, s source.Source) (backend.Folder, error) {
	u, err := r.moduleURL(s)
	if err != nil {
		return nil, err
	}
	if cmp.Or(s.Getter, u.Scheme) == "gcs" {
		return gcs.OpenFolder(ctx, u, r.dir, r.env)
	}
	return s3.OpenFolder(ctx, u, r.dir, r.env)
}

// downloadObject saves the object that a source of kind Bucket names.
func (r *Run) downloadObject(ctx context.Context, s source.Source, path string) error {
	folder, err := r.openBucket(ctx, s)
	if err != nil {
		return err
	}
	content, size, err := folder.Open(ctx, "")
	if err != nil {
		return err
	}
	defer content.Close()
	if err := archive.MaxBytes.Check(size); err != nil {
		return err
	}
	capped := &io.LimitedReader{R: content, N: int64(archive.MaxBytes) + 1}
	if err := files.Create(path, capped); err != nil {
		return err
	}
	return archive.MaxBytes.Check(int64(archive.MaxBytes) + 1 - capped.N)
}

// downloadFolder makes dest from the objects below the address of a source of kind Bucket.
func (r *Run) downloadFolder(ctx context.Context, s source.Source, dest string) error {
	if s.Checksum != "" {
		return errFolderChecksum
	}
	folder, err := r.openBucket(ctx, s)
	if err != nil {
		return err
	}
	found := false
	err = archive.Collect(dest, func(add archive.AddFile) error {
		return folder.Walk(ctx, func(name string) error {
			if name == "" || strings.HasSuffix(name, "/") {
				return nil // consoles make these to show a folder
			}
			content, size, err := folder.Open(ctx, name)
			if err != nil {
				return err
			}
			found = true
			return errors.Join(add(name, size, content), content.Close())
		})
	})
	if err == nil && !found {
		return errors.New("the bucket has no objects in that folder. For an archive, add its format, as in ?archive=zip")
	}
	return err
}
