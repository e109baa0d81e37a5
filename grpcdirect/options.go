package grpcdirect

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"runtime"

	"google.golang.org/grpc"
	"google.golang.org/grpc/grpclog"
)

var logger = grpclog.Component("grpcdirect")

// foreignOption explains why an option that this package did not make rules
// out the direct path. Such an option is opaque, and may be one that no call
// should miss, such as an interceptor that authorises.
func foreignOption(index int, option reflect.Value) error {
	name := option.Type().String()
	// Most of grpc-go's options wrap a closure, which is named after their constructor.
	if v := reflect.Indirect(option); v.Kind() == reflect.Struct && v.NumField() == 1 && v.Field(0).Kind() == reflect.Func {
		closure := runtime.FuncForPC(v.Field(0).Pointer()).Name()
		if m := regexp.MustCompile(`(\w+)\.func[\d.]+$`).FindStringSubmatch(closure); m != nil {
			name = m[1]
		}
	}
	err := fmt.Errorf("option %d (%s) is not from package grpcdirect, so only grpc-go can apply it; use grpcdirect's option of that name if there is one", index+1, name)
	logger.Warningf("Calls will go through grpc-go: %v", err)
	return err
}

// globalFallback returns why a setting of the whole process rules out the direct path, if one does.
func globalFallback() error {
	switch {
	case os.Getenv("GRPC_BINARY_LOG_FILTER") != "":
		return errors.New("GRPC_BINARY_LOG_FILTER is set, and only grpc-go writes the binary log")
	case grpc.EnableTracing:
		return errors.New("grpc.EnableTracing is set, and only grpc-go writes those traces")
	}
	return nil
}
