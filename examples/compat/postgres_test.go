//go:build linux

package compat

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// A postgres is a PostgreSQL server with a new, empty cluster.
type postgres struct {
	t       *testing.T // outlives the subtests, which restart the server
	address string
	cmd     proctest.Cmd
	process *proctest.Proc
}

func startPostgres(t *testing.T) *postgres {
	programs, _ := filepath.Glob("/usr/lib/postgresql/*/bin/postgres")
	if len(programs) == 0 {
		proctest.Missing(t, "PostgreSQL's server", "postgresql")
	}
	dir, err := os.MkdirTemp("", "ringlane-postgres-")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	command := func(name string, args ...string) proctest.Cmd {
		c := proctest.Command(filepath.Join(filepath.Dir(programs[0]), name), args...)
		c.Dir = dir
		if os.Geteuid() == 0 { // which PostgreSQL refuses
			must(t, os.Chown(dir, 65534, 65534))
			c = c.AsNobody()
		}
		return c
	}
	proctest.Run(t, command("initdb", "--no-sync", "--auth=trust", "--username=test", "--locale=C", "data"))

	// No other test uses this loopback address, so the port stays free during a restart.
	const host = "127.0.54.32"
	l, err := net.Listen("tcp", host+":0")
	must(t, err)
	must(t, l.Close())
	port := strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
	p := &postgres{t: t, address: l.Addr().String(), cmd: command("postgres", "-D", "data", "-F", "-k", "", "-h", host, "-p", port)}
	p.start()
	return p
}

func (p *postgres) start() {
	process := proctest.Start(p.t, p.cmd)
	p.process = process
	p.t.Cleanup(func() {
		process.Signal(syscall.SIGQUIT) // unlike SIGKILL, this frees its shared memory
		<-process.Done()
	})
	process.Expect("ready to accept connections")
}

func (p *postgres) stop() {
	p.process.Signal(syscall.SIGINT)
	p.process.Success()
}

func wantCode(t *testing.T, err error, code string) {
	t.Helper()
	if e, ok := errors.AsType[*pgconn.PgError](err); !ok || e.Code != code {
		t.Fatalf("got %v, want the SQLSTATE %s", err, code)
	}
}

func TestPostgres(t *testing.T) {
	server := startPostgres(t)
	onEachRoute(t, server.address, func(t *testing.T, s stack, address string) {
		ctx := testContext(t)
		config, err := pgxpool.ParseConfig("postgres://test@" + address + "/postgres?sslmode=disable")
		must(t, err)
		config.ConnConfig.DialFunc = s.DialContext
		config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return true }
		pool, err := pgxpool.NewWithConfig(ctx, config)
		must(t, err)
		defer pool.Close()
		c, err := pgx.ConnectConfig(ctx, config.ConnConfig)
		must(t, err)
		defer c.Close(ctx)

		copyBothWays(ctx, t, c)
		cancelQuery(ctx, t, c, pool)

		// After a restart the old connection gives the server's reason, and the pool recovers.
		server.stop()
		server.start()
		wantCode(t, c.PgConn().WaitForNotification(ctx), "57P01")
		_, err = pool.Exec(ctx, "select 1")
		must(t, err)
	})
}

func copyBothWays(ctx context.Context, t *testing.T, c *pgx.Conn) {
	var rows, back bytes.Buffer
	for i := range 20_000 {
		fmt.Fprintf(&rows, "%d\t%0200d\n", i, i)
	}
	_, err := c.Exec(ctx, "create temporary table t (n int, s text)")
	must(t, err)
	_, err = c.PgConn().CopyFrom(ctx, bytes.NewReader(rows.Bytes()), "copy t from stdin")
	must(t, err)
	_, err = c.PgConn().CopyTo(ctx, &back, "copy (select * from t order by n) to stdout")
	must(t, err)
	if !bytes.Equal(back.Bytes(), rows.Bytes()) {
		t.Fatalf("COPY returned %d bytes that differ from the %d sent", back.Len(), rows.Len())
	}
}

// cancelQuery cancels through a second connection, which pgx dials at the first one's RemoteAddr.
func cancelQuery(ctx context.Context, t *testing.T, c *pgx.Conn, pool *pgxpool.Pool) {
	pid, result := c.PgConn().PID(), make(chan error, 1)
	go func() {
		_, err := c.Exec(ctx, "select pg_sleep(600)")
		result <- err
	}()
	eventually(t, "the query runs", func() (running bool) {
		must(t, pool.QueryRow(ctx, "select count(*) = 1 from pg_stat_activity where pid = $1 and wait_event = 'PgSleep'", pid).Scan(&running))
		return running
	})
	must(t, c.PgConn().CancelRequest(ctx))
	wantCode(t, <-result, "57014")
	must(t, c.Ping(ctx))
}
