//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// runTests builds everything before it takes its turn on the guests.
func runTests(ctx context.Context, o *options, patterns, testFlags []string) error {
	dir, err := workingDir()
	if err != nil {
		return err
	}
	if len(patterns) == 0 {
		patterns = []string{checkoutOf(dir) + "/..."}
	}
	pkgs, err := findPackages(ctx, patterns, o.run)
	if err != nil {
		return err
	}
	if len(pkgs) == 0 {
		return fmt.Errorf("no test in %s matches %s", strings.Join(patterns, " "), o.run)
	}
	built, err := os.MkdirTemp("", "ringlane-tests-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(built)
	for i, p := range pkgs {
		if err := p.build(ctx, filepath.Join(built, strconv.Itoa(i)), o.race); err != nil {
			return err
		}
	}

	g, err := acquire(ctx, o)
	if err != nil {
		return err
	}
	defer g.release()
	failed := 0
	for i, p := range pkgs {
		if !g.test(ctx, p, filepath.Join(built, strconv.Itoa(i)), testFlags) {
			failed++
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d packages failed on Linux %s", failed, len(pkgs), o.kernel)
	}
	return nil
}

// test runs one package's tests, prints the outcome as go test would, and reports success.
func (g *guests) test(ctx context.Context, p pkg, programs string, testFlags []string) bool {
	c := proctest.Cmd{Env: g.env, Dir: p.Dir, Args: append([]string{
		"/run/lab/job/" + p.binary(), "-test.v", "-test.run=" + g.run,
		fmt.Sprint("-test.count=", g.count), fmt.Sprint("-test.timeout=", g.limit),
	}, testFlags...)}
	log := &testLog{echo: g.verbose}
	var took time.Duration
	err := g.job(ctx, checkoutOf(p.Dir), programs, func() error {
		defer func(start time.Time) { took = time.Since(start) }(time.Now())
		// The test binary's own timeout comes first, since it prints every goroutine's stack.
		if err := g.exec(ctx, 1, g.limit+killLimit, c, log); err != nil {
			return err
		}
		return judge(log.String())
	})
	if err == nil {
		fmt.Printf("ok  \t%s\t%.1fs\n", p.ImportPath, took.Seconds())
		return true
	}
	if !g.verbose {
		fmt.Print(log.String())
	}
	fmt.Printf("FAIL\t%s\t%.1fs\t%v\n", p.ImportPath, took.Seconds(), err)
	return false
}

var skipLine = regexp.MustCompile(`(?m)^\s*--- SKIP: (\S+)`)

// judge finds what a zero exit status hides: no tests at all, or skips other than labtest.NeedLong's.
func judge(output string) error {
	if strings.Contains(output, "testing: warning: no tests to run") {
		return errors.New("no test matches -run")
	}
	var skipped []string
	for _, match := range skipLine.FindAllStringSubmatch(output, -1) {
		if !strings.Contains(output, " "+match[1]+" is a long run;") {
			skipped = append(skipped, match[1])
		}
	}
	if len(skipped) > 0 {
		return fmt.Errorf("a skip is a failure in the lab: %s", strings.Join(skipped, ", "))
	}
	return nil
}

type testLog struct {
	echo bool
	mu   sync.Mutex
	text strings.Builder
}

func (l *testLog) Write(b []byte) (int, error) {
	if l.echo {
		_, _ = os.Stdout.Write(b)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *testLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
