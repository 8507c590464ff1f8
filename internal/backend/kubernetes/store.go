package kubernetes

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/terrace-iac/terrace/internal/backend"
	"github.com/terrace-iac/terrace/internal/limit"
)

const (
	partSize       = 1 << 20 // the most that a Secret holds
	infoAnnotation = "app.terraform.io/lock-info"
)

type store struct {
	*namespace
	secret string
	tags   map[string]string

	held string
	head *object // the first Secret, as last seen
	// split is set if the stored state may go on in further Secrets, as Terraform splits a large one.
	split bool
}

func (s *store) Location() string { return "the Secret " + s.name + "/" + s.secret }
func (s *store) lease() string    { return "lock-" + s.secret }

func (s *store) part(i int) string {
	if i == 0 {
		return s.secret
	}
	return fmt.Sprintf("%s-part-%d", s.secret, i)
}

func (s *store) Read(ctx context.Context) ([]byte, error) {
	var packed []byte
	for i := 0; len(packed) == i*partSize; i++ {
		secret, err := s.secrets.load(ctx, s.part(i))
		if err != nil {
			return nil, err
		}
		if s.split = i > 0; i == 0 {
			s.head = secret
		}
		text, _, _ := unstructured.NestedString(secret.Object, "data", "tfstate")
		if packed, err = base64.StdEncoding.AppendDecode(packed, []byte(text)); err != nil {
			return nil, err
		}
	}
	if len(packed) == 0 {
		return nil, nil
	}
	data, err := unpack(packed)
	if _, corrupt := errors.AsType[flate.CorruptInputError](err); s.split &&
		(corrupt || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader) || errors.Is(err, io.ErrUnexpectedEOF)) {
		return append([]byte{backend.TornMark}, packed...), nil // the parts are from two writes
	}
	return data, err
}

func unpack(packed []byte) ([]byte, error) {
	reader, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	return limit.State.ReadAll(reader)
}

// MayTear implements backend.Piecemeal. JSON never grows when it is compressed.
func (*store) MayTear(size int) bool { return size >= partSize }

func (s *store) Write(ctx context.Context, data []byte) error {
	if s.held != "" {
		_, holder, err := s.holder(ctx)
		if err == nil {
			err = backend.Kept(holder, s.held)
		}
		if err != nil {
			return err
		}
	}
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	if _, err := writer.Write(data); errors.Join(err, writer.Close()) != nil {
		return errors.New("the state cannot be compressed")
	}
	stale := s.split || s.head == nil
	parts := slices.Collect(slices.Chunk(packed.Bytes(), partSize))
	s.split = s.split || len(parts) > 1
	for i, part := range parts {
		if err := s.writePart(ctx, i, part); err != nil {
			return err
		}
	}
	if !stale {
		return nil
	}
	return s.removeParts(ctx, len(parts))
}

func (s *store) writePart(ctx context.Context, i int, part []byte) (err error) {
	secret := s.head
	if i > 0 || secret == nil {
		if secret, err = s.secrets.load(ctx, s.part(i)); err != nil {
			return err
		}
	}
	secret.SetAnnotations(merged(secret.GetAnnotations(), map[string]string{"encoding": "gzip"}))
	if err := unstructured.SetNestedField(secret.Object, base64.StdEncoding.EncodeToString(part), "data", "tfstate"); err != nil {
		return err
	}
	switch secret, err = s.secrets.save(ctx, secret, s.tags); {
	case raced(err):
		return backend.ErrMoved
	case err == nil && i == 0:
		s.head = secret
	}
	return err
}

func (s *store) removeParts(ctx context.Context, from int) error {
	for i := from; ; i++ {
		if found, err := s.secrets.remove(ctx, s.part(i)); !found {
			return err
		}
	}
}

func (s *store) holder(ctx context.Context) (*object, *backend.LockedError, error) {
	lease, err := s.leases.load(ctx, s.lease())
	if err != nil {
		return nil, nil, err
	}
	id, _, _ := unstructured.NestedString(lease.Object, "spec", "holderIdentity")
	if id == "" {
		return lease, nil, nil
	}
	holder := backend.Held([]byte(lease.GetAnnotations()[infoAnnotation]))
	holder.Holder.ID = id
	return lease, holder, nil
}

func (s *store) Lock(ctx context.Context, info backend.LockInfo) (string, error) {
	for {
		lease, holder, err := s.holder(ctx)
		switch {
		case err != nil:
		case holder != nil:
			err = backend.Taken(holder, info.ID)
		default:
			lease.Object["spec"] = map[string]any{"holderIdentity": info.ID}
			lease.SetAnnotations(merged(lease.GetAnnotations(), map[string]string{infoAnnotation: string(info.JSON(""))}))
			if _, err = s.leases.save(ctx, lease, s.tags); raced(err) {
				continue
			}
		}
		if err != nil {
			return "", err
		}
		s.held = info.ID
		return info.ID, nil
	}
}

func (s *store) Unlock(ctx context.Context, id string) error {
	s.held = ""
	lease, holder, err := s.holder(ctx)
	if err == nil {
		err = backend.Owns(holder, id)
	}
	if err != nil {
		return err
	}
	unstructured.RemoveNestedField(lease.Object, "spec", "holderIdentity")
	unstructured.RemoveNestedField(lease.Object, "metadata", "annotations", infoAnnotation)
	_, err = s.leases.save(ctx, lease, s.tags)
	return err
}
