package gcs

import (
	"context"
	"errors"
	"io"
	"net/url"
	"strconv"
	"strings"

	"github.com/zclconf/go-cty/cty"
	"google.golang.org/api/option"
	"google.golang.org/api/storage/v1"

	"github.com/terrace-iac/terrace/internal/backend"
	"github.com/terrace-iac/terrace/internal/backend/web"
	"github.com/terrace-iac/terrace/internal/environ"
)

type folder struct {
	objects     *storage.ObjectsService
	bucket, key string
	generation  int64 // 0 for the latest
}

// OpenFolder reads a module's address, which may end in #GENERATION. Whatever its host, only Google's gets the token.
func OpenFolder(ctx context.Context, u *url.URL, dir string, env environ.Env) (backend.Folder, error) {
	path, ok := strings.CutPrefix(u.Path, "/storage/v1/")
	f := &folder{}
	f.bucket, f.key, _ = strings.Cut(path, "/")
	var err error
	if u.Fragment != "" {
		f.generation, err = strconv.ParseInt(u.Fragment, 10, 64)
	}
	if !ok || err != nil || f.key == "" || !strings.HasSuffix(u.Host, ".googleapis.com") {
		return nil, errors.New("the address must have the form gcs::https://www.googleapis.com/storage/v1/BUCKET/PATH")
	}
	options, err := folderOptions(ctx, dir, env)
	if err != nil {
		return nil, err
	}
	service, err := storage.NewService(ctx, options...)
	if err != nil {
		return nil, err
	}
	f.objects = service.Objects
	return f, nil
}

// folderOptions gives Google's usual settings. Those that only the backend has are meant for the bucket of the state.
func folderOptions(ctx context.Context, dir string, env environ.Env) ([]option.ClientOption, error) {
	s := backend.NewSettings(dir, env.With(map[string]string{"GOOGLE_BACKEND_CREDENTIALS": ""}), cty.NilVal)
	if env["GOOGLE_APPLICATION_CREDENTIALS"] != "" {
		delete(s.Env, "GOOGLE_CREDENTIALS")
	}
	if host := env["STORAGE_EMULATOR_HOST"]; host != "" {
		if !strings.Contains(host, "://") {
			host = "http://" + host
		}
		client := web.Retries(web.DefaultRetries).Client(s.Network(), nil)
		return []option.ClientOption{option.WithHTTPClient(client), option.WithEndpoint(strings.TrimSuffix(host, "/") + "/storage/v1/")}, nil
	}
	client, err := authorized(ctx, s, "")
	return []option.ClientOption{option.WithHTTPClient(client)}, err
}

func (f *folder) prefix() string { return strings.TrimSuffix(f.key, "/") + "/" }

func (f *folder) Open(ctx context.Context, name string) (io.ReadCloser, int64, error) {
	call := f.objects.Get(f.bucket, f.key)
	if name != "" {
		call = f.objects.Get(f.bucket, f.prefix()+name)
	} else if f.generation != 0 {
		call.Generation(f.generation)
	}
	response, err := call.Context(ctx).Download()
	if err != nil {
		return nil, 0, err
	}
	return response.Body, response.ContentLength, nil
}

func (f *folder) Walk(ctx context.Context, visit func(string) error) error {
	if f.generation != 0 {
		return errors.New("only an archive can have a generation")
	}
	return f.objects.List(f.bucket).Prefix(f.prefix()).Pages(ctx, func(page *storage.Objects) error {
		for _, object := range page.Items {
			if err := visit(strings.TrimPrefix(object.Name, f.prefix())); err != nil {
				return err
			}
		}
		return nil
	})
}
