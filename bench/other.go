//go:build linux

package main

import (
	"bytes"
	"debug/buildinfo"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/ringlane/ringlane/bench/internal/results"
	"github.com/ringlane/ringlane/internal/units"
)

// The other link is the shm link of another build of this program, such as that of an earlier
// release. Each sample is a run of that program, which starts a server of its own. Only flags that
// the first release has are passed to it.
var otherDrivers = func() map[string]driver {
	drivers := map[string]driver{}
	for _, test := range []string{"latency", "rate", "bulk", "messages", "http", "dial", "idle", "rest", "crowd", "beside-tcp", "beside-timer"} {
		drivers[test] = driver{otherClient, otherServer}
	}
	return drivers
}()

func otherServer(v *service) error {
	v.ready <- ""
	return nil
}

func otherClient(t *trial) error {
	args := []string{
		"-q", "-json", "-", "-links", "shm", "-rounds", "1", "-tests", t.Test, "-time", t.duration.String(),
		"-size", strconv.Itoa(t.Size), "-conns", strconv.Itoa(t.Conns), "-server-cpu=" + t.config.serverCPUs,
	}
	if t.Pace > 0 {
		args = append(args, "-pace", strconv.Itoa(t.Pace))
	}
	var complaint bytes.Buffer
	cmd := toolCommand(t.ctx, t.config.other, args...)
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%s: %w: %s", t.config.other, err, bytes.TrimSpace(complaint.Bytes()))
	}
	run, err := results.Read(bytes.NewReader(out))
	if err != nil {
		return fmt.Errorf("the output of %s: %w", t.config.other, err)
	}
	t.sample = run.Results[0].Samples[0]
	return nil
}

// findProgram returns the path of a Go program.
func findProgram(name string) (string, error) {
	path, err := exec.LookPath(units.Clean(name))
	if err == nil {
		_, err = buildinfo.ReadFile(path)
	}
	if err != nil {
		return "", fmt.Errorf("%w (make one with go build -o FILE ./bench, and name it by a path such as ./FILE)", err)
	}
	return path, nil
}

// buildVersion describes a build of this program by the version that go build stamped on it, or
// else by its name.
func buildVersion(path string) string {
	if info, err := buildinfo.ReadFile(path); err == nil && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return "shm in Ringlane " + info.Main.Version
	}
	return "shm in " + filepath.Base(path)
}
