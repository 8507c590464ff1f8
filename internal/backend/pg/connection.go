package pg

import (
	"cmp"
	"maps"
	"net/url"
	"regexp"
	"strings"

	"github.com/jackc/pgservicefile"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/terrace-iac/terrace/internal/backend"
)

// connection reads conn_str. pgx fills its gaps from the process's environment, so they are filled first from the run's.
func connection(s *backend.Settings) *pgconn.Config {
	given := s.String("conn_str", "PG_CONN_STR")
	if strings.HasPrefix(given, "postgres://") || strings.HasPrefix(given, "postgresql://") {
		given = fromURL(s, given)
	}
	defaults := fromEnvironment(s)
	maps.Copy(defaults, fromService(s, given, defaults["servicefile"]))
	var text strings.Builder
	for key, value := range defaults {
		text.WriteString(pair(key, value))
	}
	config, err := pgconn.ParseConfig(text.String() + given) // a later keyword wins
	if err != nil {                                          // it may quote the password
		s.Problem(`"conn_str" and the PG variables do not make a valid connection string, or a certificate that they name cannot be read`)
		return nil
	}
	config.Database = cmp.Or(config.Database, config.User)
	return config
}

func fromEnvironment(s *backend.Settings) map[string]string {
	env := s.Env
	settings := map[string]string{
		"host": cmp.Or(env["PGHOST"], "localhost"), "port": cmp.Or(env["PGPORT"], "5432"), "dbname": env["PGDATABASE"],
		"user": cmp.Or(env["PGUSER"], env["USER"]), "password": env["PGPASSWORD"], "passfile": s.Path(cmp.Or(env["PGPASSFILE"], "~/.pgpass")),
		"sslmode": cmp.Or(env["PGSSLMODE"], "require"), "connect_timeout": cmp.Or(env["PGCONNECT_TIMEOUT"], "30"),
		"application_name": cmp.Or(env["PGAPPNAME"], "terrace"), "servicefile": s.Path(cmp.Or(env["PGSERVICEFILE"], "~/.pg_service.conf")),
	}
	for key := range strings.FieldsSeq(`sslcert sslkey sslrootcert sslpassword sslcertmode sslsni sslnegotiation options
		target_session_attrs min_protocol_version max_protocol_version channel_binding require_auth`) {
		if value := env["PG"+strings.ToUpper(strings.ReplaceAll(key, "_", ""))]; value != "" {
			settings[key] = located(s, key, value)
		}
	}
	return settings
}

// fromService reads the service that conn_str or PGSERVICE names. pgx would rank it below the defaults given here.
func fromService(s *backend.Settings, given, path string) map[string]string {
	keyword := func(name string) string {
		match := regexp.MustCompile(`(?:^|\s)` + name + `\s*=\s*(?:'([^']*)'|(\S*))`).FindStringSubmatch(given)
		return cmp.Or(match[min(1, len(match)):]...)
	}
	name := cmp.Or(keyword("service"), s.Env["PGSERVICE"])
	if name == "" {
		return nil
	}
	path = cmp.Or(s.Path(keyword("servicefile")), path)
	if file, err := pgservicefile.ReadServicefile(path); err == nil { // its error may quote a password
		if service, err := file.GetService(name); err == nil {
			service.Settings["service"] = name
			return service.Settings
		}
	}
	s.Problem("the service %q cannot be read from %s", name, path)
	return nil
}

// located makes the value of a keyword absolute if it is a path.
func located(s *backend.Settings, key, value string) string {
	if value != "system" && (key == "sslcert" || key == "sslkey" || key == "sslrootcert") {
		return s.Path(value)
	}
	return value
}

var escape = strings.NewReplacer(`\`, `\\`, `'`, `\'`)

func pair(key, value string) string { return key + "='" + escape.Replace(value) + "' " }

// fromURL respells a URL as keywords.
func fromURL(s *backend.Settings, address string) string {
	u, err := url.Parse(address)
	if err != nil {
		s.Problem(`"conn_str" is not a valid URL; percent-encode any special character in its password`)
		return ""
	}
	password, _ := u.User.Password()
	text := ""
	for key, value := range map[string]string{
		"host": u.Hostname(), "port": u.Port(), "dbname": strings.TrimPrefix(u.Path, "/"), "user": u.User.Username(), "password": password,
	} {
		if value != "" {
			text += pair(key, value)
		}
	}
	for key, values := range u.Query() {
		text += pair(key, located(s, key, values[0]))
	}
	return text
}
