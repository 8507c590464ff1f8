package s3

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/url"
	"regexp"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/backend"
	"github.com/terrace-iac/terrace/internal/environ"
)

type folder struct {
	objects     *s3.Client
	bucket, key string
	version     *string
}

// OpenFolder reads a module's address, whose parameters may give a region, a version, a profile or keys.
func OpenFolder(ctx context.Context, u *url.URL, dir string, env environ.Env) (backend.Folder, error) {
	query := u.Query()
	bucket, region, endpoint := parseHost(u)
	f := &folder{bucket: bucket, key: strings.TrimPrefix(u.Path, "/"), version: optional(query.Get("version"))}
	if f.bucket == "" {
		f.bucket, f.key, _ = strings.Cut(f.key, "/")
	}
	if f.bucket == "" || f.key == "" {
		return nil, errors.New("the address needs a bucket and a key, as in s3::https://s3.REGION.amazonaws.com/BUCKET/KEY.zip")
	}
	if u.Scheme == "s3" {
		region = cmp.Or(region, env["AWS_REGION"], env["AWS_DEFAULT_REGION"])
	}
	values := map[string]cty.Value{}
	for name, value := range map[string]string{
		"region": cmp.Or(query.Get("region"), region, globalRegion), "endpoint": endpoint, "profile": query.Get("aws_profile"),
		"access_key": query.Get("aws_access_key_id"), "secret_key": query.Get("aws_access_key_secret"), "token": query.Get("aws_access_token"),
	} {
		values[name] = cty.StringVal(value)
	}
	a, err := newAccount(ctx, backend.NewSettings(dir, env, cty.ObjectVal(values), arguments()))
	if err != nil {
		return nil, err
	}
	f.objects = a.s3(a.endpoint("s3", "endpoint") != nil)
	return f, nil
}

// parseHost finds what a host of AWS says of the bucket and its region. Any other host is an endpoint, except in s3://BUCKET/KEY.
func parseHost(u *url.URL) (bucket, region, endpoint string) {
	amazon := regexp.MustCompile(`^(?:(.+)\.)?s3(?:\.dualstack)?(?:[.-]([a-z]+(?:-[a-z]+)+-\d+))?\.amazonaws\.com(?:\.cn)?$`)
	switch match := amazon.FindStringSubmatch(u.Host); {
	case match != nil:
		return match[1], match[2], ""
	case u.Scheme == "s3":
		return u.Host, "", ""
	default:
		return "", "", u.Scheme + "://" + u.Host
	}
}

func (f *folder) prefix() string { return strings.TrimSuffix(f.key, "/") + "/" }

func (f *folder) Open(ctx context.Context, name string) (io.ReadCloser, int64, error) {
	in := &s3.GetObjectInput{Bucket: &f.bucket, Key: &f.key, VersionId: f.version}
	if name != "" {
		in.Key, in.VersionId = new(f.prefix()+name), nil
	}
	out, err := f.objects.GetObject(ctx, in)
	if err != nil {
		return nil, 0, err
	}
	return out.Body, *cmp.Or(out.ContentLength, new(int64(-1))), nil
}

func (f *folder) Walk(ctx context.Context, visit func(string) error) error {
	if f.version != nil {
		return errors.New("only an archive can have a version")
	}
	for pages := s3.NewListObjectsV2Paginator(f.objects, &s3.ListObjectsV2Input{Bucket: &f.bucket, Prefix: new(f.prefix())}); pages.HasMorePages(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return err
		}
		for _, object := range page.Contents {
			if err := visit(strings.TrimPrefix(aws.ToString(object.Key), f.prefix())); err != nil {
				return err
			}
		}
	}
	return nil
}
